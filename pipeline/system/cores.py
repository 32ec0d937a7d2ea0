import os


def usable_cores() -> int:
    """The cores that this process may run on, which under a scheduler are fewer than the machine's."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, int(os.environ.get("SLURM_CPUS_PER_TASK") or allowed))  # Not every cluster enforces it.
