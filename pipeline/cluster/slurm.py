"""What Slurm tells a task through its environment."""

import os
import re
import time

import psutil

FIRST_PORT, PORTS = 20_000, 10_000  # below those that the kernel hands out
OF_A_JOB = re.compile(r"SLURM_(?!CONF|CLUSTERS$|JWT$)")


def outside_this_job() -> dict[str, str]:
    """The environment for sbatch. From inside a job, it would hand that job's memory, cores and end to the new one."""
    given = {name: value for name, value in os.environ.items() if name != "MASTER_ADDR"}  # Its nodes are not known yet.
    return {name: value for name, value in given.items() if not ("SLURM_JOB_ID" in given and OF_A_JOB.match(name))}


def task_as_rank() -> dict[str, str]:
    """torchrun's variables, for a task that srun started. A batch script or an interactive shell is not one."""
    given = os.environ
    # The tasks of an srun that is typed into such a shell inherit its port, but not its terminal.
    if "SLURM_STEP_NUM_TASKS" not in given or ("SLURM_PTY_PORT" in given and psutil.Process().terminal()):
        return {}
    step = 16 * int(given["SLURM_JOB_ID"]) + int(given["SLURM_STEP_ID"])
    return {
        "RANK": given["SLURM_PROCID"],
        "WORLD_SIZE": given["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": given["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": str(tasks_by_node(given["SLURM_STEP_TASKS_PER_NODE"])[int(given["SLURM_NODEID"])]),
        "MASTER_ADDR": given.get("MASTER_ADDR") or first_host(given["SLURM_STEP_NODELIST"]),
        "MASTER_PORT": given.get("MASTER_PORT", str(FIRST_PORT + step % PORTS)),
    }


def tasks_by_node(counts: str) -> list[int]:
    """2(x3),1 is 2, 2, 2, 1."""
    return [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts) for _ in range(int(times or 1))]


def first_host(hosts: str) -> str:
    """gpu[03-05,07],big1 begins with gpu03. A container may have no `scontrol` to ask."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).partition(",")[0]


def end_time() -> float:
    """When the job's time is up, in seconds since 1970. If that has passed, the job was given longer."""
    given = os.environ.get("SLURM_JOB_END_TIME", "")
    return float(given) if given.isdigit() and int(given) > time.time() else float("inf")
