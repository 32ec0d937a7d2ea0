"""Which rank this process is, and how the ranks find each other."""

import os
import sys
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

# Set by `run`: ranks on one machine then meet in this file, and no port is opened to the network.
MEETING_FILE = "FROMZERO_MEETING_FILE"
# The other ranks wait while the first tokenizes the corpus.
PREPARATION_TIMEOUT = timedelta(days=2)
COLLECTIVE_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    local_size: int

    @classmethod
    def from_environment(cls) -> "World":
        """As torchrun and the deepspeed launcher describe it. A bare process is a world of one."""
        size = int(os.environ.get("WORLD_SIZE", 1))
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
        return cls(int(os.environ.get("RANK", 0)), size, int(os.environ.get("LOCAL_RANK", 0)), local_size)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.local_rank) if torch.cuda.is_available() else torch.device("cpu")

    def meet(self) -> dist.Store:
        """Waits for the leader, however long its preparations take."""
        store: dist.Store
        if self.size == 1:
            store = dist.HashStore()
        elif path := os.environ.get(MEETING_FILE):
            store = dist.FileStore(path, self.size)
        else:
            store = next(dist.rendezvous("env://", timeout=PREPARATION_TIMEOUT))[0]
        store.set_timeout(PREPARATION_TIMEOUT)
        # torchrun's store outlives a restart, with the last attempt's keys in it.
        return dist.PrefixStore(f"fromzero-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

    def join(self, store: dist.Store) -> None:
        if self.local_size == self.size:
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(self.device)
        store.set_timeout(COLLECTIVE_TIMEOUT)
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=self.rank,
            world_size=self.size,
            timeout=COLLECTIVE_TIMEOUT,
            device_id=self.device if on_gpu and self.size > 1 else None,
        )

    def sum(self, *values: float | torch.Tensor) -> list[float]:
        """Each value added up over the ranks. This waits for the device."""
        totals = torch.stack([torch.as_tensor(value, dtype=torch.float64, device=self.device) for value in values])
        if self.size > 1:
            dist.all_reduce(totals)
        return totals.tolist()
