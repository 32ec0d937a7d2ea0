"""What this machine can do, as far as the defaults need to know."""

import ctypes
import os
import platform
import shutil
import sysconfig
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

from pipeline.cores import usable_cores

# Dense 16-bit TFLOP/s, from the makers' data sheets. The first name that matches counts.
PEAK_TERAFLOPS = {
    "B200": 2250,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "L40": 181,
    "A40": 150,
    "4090": 165,
    "V100": 125,
    "L4": 121,
    "3090": 71,
    "T4": 65,
}
# Rough rates of real training, for sizing a run. They are constants so that a recipe resolves the same each time.
USUAL_MFU = 0.35
UNKNOWN_GPU_TERAFLOPS = 60
CORE_FLOPS = {"fp32": 35e9, "bf16": 80e9}


@dataclass(frozen=True)
class Hardware:
    name: str
    gpus: int
    cores: int
    gpu_memory: int
    has_bf16: bool
    can_compile: bool

    @property
    def peak_flops(self) -> float | None:
        """Of one GPU, if it is a known one."""
        matches = (rate * 1e12 for name, rate in PEAK_TERAFLOPS.items() if self.gpus and name in self.name)
        return next(matches, None)

    def training_flops(self, ranks: int) -> float:
        if self.gpus:
            return ranks * USUAL_MFU * (self.peak_flops or UNKNOWN_GPU_TERAFLOPS * 1e12)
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


def keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, so each pass on a CPU would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)  # the most that it allows


def has_program(variable: str, usual_name: str) -> bool:
    return shutil.which(os.environ.get(variable, usual_name)) is not None
