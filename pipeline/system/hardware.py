"""What this machine can do, as far as the defaults need to know."""

import ctypes
import os
import platform
import re
import shutil
import sysconfig
import timeit
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import torch

from pipeline.errors import UserError
from pipeline.system.cores import usable_cores

# Dense 16-bit TFLOP/s and GiB, from the makers' data sheets. The first name that matches counts.
GPUS = {
    "B200": (2250, 179),
    "H100 PCIe": (756, 79),
    "H100 NVL": (835, 93),
    "H100": (989, 79),
    "H200": (989, 139),
    "A100": (312, 79),
    "L40S": (362, 44),
    "L40": (181, 44),
    "A40": (150, 44),
    "4090": (165, 23),
    "V100": (125, 31),
    "L4": (121, 22),
    "3090": (71, 23),
    "T4": (65, 14),
}
WITHOUT_BF16 = ("V100", "T4")
USUAL_GPU = "H100"
# Rough rates of real training, for sizing a run. They are constants so that a recipe resolves the same each time.
USUAL_MFU = 0.35
UNKNOWN_GPU_TERAFLOPS = 60
CORE_FLOPS = {"fp32": 40e9, "bf16": 80e9}


@dataclass(frozen=True)
class Hardware:
    name: str
    gpus: int
    cores: int
    gpu_memory: int
    has_bf16: bool
    can_compile: bool
    mfu: float = USUAL_MFU

    @property
    def peak_flops(self) -> float | None:
        """Of one GPU, if it is a known one."""
        matches = (rate * 1e12 for name, (rate, _) in GPUS.items() if self.gpus and re.search(rf"{name}\b", self.name))
        return next(matches, None)

    def training_flops(self, ranks: int) -> float:
        if self.gpus:
            return ranks * self.mfu * (self.peak_flops or UNKNOWN_GPU_TERAFLOPS * 1e12)
        return self.cores * CORE_FLOPS["bf16" if self.has_bf16 else "fp32"]


def detect() -> Hardware:
    has_headers = Path(sysconfig.get_path("include"), "Python.h").is_file()
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(0)
        has_triton = find_spec("triton") is not None and gpu.major >= 7
        can_compile = has_triton and has_headers and has_program("CC", "gcc")
        # torch.cuda.is_bf16_supported() also says yes where bf16 is only emulated.
        return Hardware(
            gpu.name, torch.cuda.device_count(), usable_cores(), gpu.total_memory, gpu.major >= 8, can_compile
        )
    # On a Mac, g++ exists even when all that it does is offer to install Xcode.
    can_compile = has_headers and has_program("CXX", "g++") and platform.system() == "Linux"
    return Hardware("CPU", 0, usable_cores(), 0, torch.cpu._is_avx512_bf16_supported(), can_compile)


def described(name: str, count: int) -> Hardware:
    """A machine that is not at hand. `cpu` stands for this one's."""
    if name.lower() == "cpu":
        return replace(detect(), name="CPU", gpus=0, gpu_memory=0)
    known = next((each for each in GPUS if each.lower() == name.lower()), None)
    if not known:
        raise UserError(f"{name!r} is not a known GPU. Take the nearest of: {', '.join(GPUS)}, cpu.")
    return Hardware(known, count, usable_cores(), GPUS[known][1] << 30, known not in WITHOUT_BF16, True)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """What MFU is a share of, for one rank: the data sheet's figure, or else the best of a few large products."""
    if known := detect().peak_flops:
        return known
    size = 4096 if device.type == "cuda" else 768
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    return 2 * size**3 / min(timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1, repeat=4))


def keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, so each pass on a CPU would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(most_mappings, 0)


def has_program(variable: str, usual_name: str) -> bool:
    return shutil.which(os.environ.get(variable, usual_name)) is not None
