"""Which rank this process is, and the process group that it trains in."""

import os
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from pipeline.cluster import slurm
from pipeline.system.cores import usable_cores

LOOPBACK = "127.0.0.1"
# The watchdog ends a stuck job, and names the cause. The collectives' own timeout must not come first.
COLLECTIVE_TIMEOUT = timedelta(days=7)
BANDWIDTH_BYTES = {"cuda": 256 << 20, "cpu": 16 << 20}


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    local_size: int
    master: tuple[str, int] = (LOOPBACK, 0)

    @classmethod
    def from_environment(cls) -> "World":
        """As torchrun, the deepspeed launcher or srun describes it. A bare process is a world of one."""
        given = os.environ if "RANK" in os.environ else slurm.task_as_rank()
        local_size = int(given.get("LOCAL_WORLD_SIZE") or given.get("LOCAL_SIZE") or 1)
        master = given.get("MASTER_ADDR", LOOPBACK), int(given.get("MASTER_PORT", 0))
        numbers = given.get("RANK", 0), given.get("WORLD_SIZE", 1), given.get("LOCAL_RANK", 0)
        rank, size, local_rank = map(int, numbers)
        return cls(rank, size, local_rank, local_size, master)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def spans_nodes(self) -> bool:
        return self.local_size < self.size

    @property
    def device(self) -> torch.device:
        """A scheduler may show each rank only its own GPU."""
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return torch.device("cuda", self.local_rank % gpus) if gpus else torch.device("cpu")

    def join(self, store: dist.Store) -> None:
        if not self.spans_nodes:
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
        elif interface := interface_towards(self.master[0]):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)  # A host's own name often means loopback.
        if self.local_size > 1 and "OMP_NUM_THREADS" not in os.environ:
            sharers = 1 if "SLURM_CPUS_PER_TASK" in os.environ and slurm.task_as_rank() else self.local_size
            torch.set_num_threads(max(usable_cores() // sharers, 1))
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(self.device)
        # DeepSpeed makes a group of its own, with the default timeout.
        dist.distributed_c10d.default_pg_timeout = COLLECTIVE_TIMEOUT
        dist.distributed_c10d.default_pg_nccl_timeout = COLLECTIVE_TIMEOUT
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=self.rank,
            world_size=self.size,
            device_id=self.device if on_gpu and self.size > 1 else None,
        )

    def gather(self, *values: float | torch.Tensor) -> list[list[float]]:
        """For each value, what each rank has. This waits for the device."""
        own = torch.stack([torch.as_tensor(value, dtype=torch.float64, device=self.device) for value in values])
        table = own.new_zeros(len(own), self.size)
        table[:, self.rank] = own
        if self.size > 1:
            dist.all_reduce(table)
        return table.tolist()

    def all_reduce_bandwidth(self) -> float:
        """Bytes a second through each rank's link, which NCCL's tests call bus bandwidth."""
        size = BANDWIDTH_BYTES[self.device.type]
        buffer = torch.zeros(size // 4, device=self.device)
        times = []
        for _ in range(3):
            start = time.perf_counter()
            dist.all_reduce(buffer)
            buffer[0].item()
            times.append(time.perf_counter() - start)
        return size * 2 * (self.size - 1) / self.size / min(times)


def interface_towards(host: str) -> str | None:
    """Connecting a datagram socket only looks up the route."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        own = probe.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address == own for each in addresses) and not own.startswith("127."):
                return name
    return None
