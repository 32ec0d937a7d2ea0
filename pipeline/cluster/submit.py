"""The `submit` command: a whole run as Slurm jobs, each of which waits for the one before."""

import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from pipeline.cluster.slurm import outside_this_job
from pipeline.console import say
from pipeline.data.corpus import Corpus
from pipeline.data.pieces import pieces_of
from pipeline.errors import Lost, Stopped, UserError
from pipeline.formats.names import FAMILIES
from pipeline.recipe.anchoring import anchor_paths
from pipeline.recipe.branch import parent_of
from pipeline.recipe.estimate import estimate
from pipeline.recipe.schema import CpuJobs, Recipe, Slurm
from pipeline.recipe.sizing import vocab_size_for
from pipeline.run.command import checked_inputs
from pipeline.run.data_stages import estimated_bytes, ready_tokenizer
from pipeline.system import hardware
from pipeline.system.files import claim, shipped_folder, write_text
from pipeline.train.checkpoints import checkpoint

CORES_PER_RANK = 4
CORES_PER_CPU_JOB = 8
NAMES_GPUS = re.compile(r"--gres[= ]\S*gpu\S*")


class Job(NamedTuple):
    name: str
    commands: list[list[str]]  # fromzero's arguments
    parts: int = 0  # of a job array

    @property
    def is_training(self) -> bool:
        return self.name == "train"

    def settings_in(self, recipe: Recipe) -> Slurm | CpuJobs:
        return recipe.slurm if self.is_training else recipe.slurm.cpu


def submit(given: Recipe, dry_run: bool) -> dict[str, Any]:
    corpus = checked_inputs(given)
    if not dry_run and not shutil.which("sbatch"):
        raise UserError("There is no sbatch here. Submit from a Slurm login node, or see the scripts with --dry-run.")
    recipe = for_cluster(given, corpus)
    out = Path(recipe.out)
    # Queued jobs read their recipe later, so each submission keeps its own.
    folder = out / "slurm" / time.strftime("%Y%m%d-%H%M%S")
    jobs = list(jobs_of(recipe, corpus, folder / "recipe.yaml"))
    scripts = {job.name: script_of(job, recipe, folder) for job in jobs}
    if dry_run:
        return {"scripts": scripts}
    with claim(out, "run"):
        if recipe.tokenizer.name or recipe.model.init_from:  # Compute nodes may have no network.
            ready_tokenizer(recipe, corpus, checkpoint.newest(out))
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / "recipe.yaml", recipe.to_yaml(with_stop=True))
        for name, script in scripts.items():
            write_text(folder / f"{name}.sbatch", script)
    # On the command line too, since SBATCH_ variables would override the script's lines.
    ids, cancel = chain([[*options_of(job, recipe, folder), str(folder / f"{job.name}.sbatch")] for job in jobs])
    say(f"The logs will be in {folder}. To call it all off: {shlex.join(cancel)}")
    return {"jobs": [{"stage": name, "id": job} for name, job in zip(scripts, ids, strict=True)], "logs": str(folder)}


def largest_node() -> tuple[int, bool]:
    """Its cores, and whether the cluster has GPUs. Off a cluster, a usual one."""
    listing = "64 gpu"
    with suppress(UserError, FileNotFoundError):
        listing = call("sinfo", "--noheader", "--format=%c %G")
    return max(map(int, re.findall(r"^\d+", listing, re.MULTILINE)), default=1), "gpu" in listing


def for_cluster(given: Recipe, corpus: Corpus) -> Recipe:
    """Settles what the CPU jobs would otherwise derive from the wrong hardware, and finds mistakes before the queue."""
    recipe = given.model_copy(deep=True)
    recipe.out = str(Path(recipe.out).absolute())
    anchor_paths(recipe)
    slurm, (cores, has_gpus) = recipe.slurm, largest_node()
    slurm.fill(gpus=int(has_gpus))
    ranks_per_node = slurm.gpus or max((recipe.train.ranks or 1) // slurm.nodes, 1)
    recipe.train.ranks = slurm.nodes * ranks_per_node
    slurm.fill(cores=max(min(CORES_PER_RANK, cores // ranks_per_node), 1))
    options = [option for option in slurm.options if not NAMES_GPUS.fullmatch(option)]
    slurm.cpu.fill(cores=min(CORES_PER_CPU_JOB, cores), options=options, setup=slurm.setup, wrapper=slurm.wrapper)
    if checkpoint.newest(Path(recipe.out)):
        return recipe
    if recipe.train.continue_from:
        recipe.train.continue_from = str(parent_of(recipe).folder.absolute())
        return recipe
    machine = hardware.described(hardware.USUAL_GPU if slurm.gpus else "cpu", recipe.train.ranks)
    if not (recipe.tokenizer.name or recipe.model.init_from or corpus.shard_folders):
        recipe.tokenizer.fill(vocab_size=vocab_size_for(recipe, sum(map(estimated_bytes, corpus.sources)), machine))
    estimate(recipe, machine)
    return recipe


def jobs_of(recipe: Recipe, corpus: Corpus, recipe_file: Path) -> Iterator[Job]:
    def until(stage: str, *options: str) -> list[list[str]]:
        return [["run", str(recipe_file), "--until", stage, *options]]

    if corpus.files() and not checkpoint.newest(Path(recipe.out)):
        parts = min(recipe.slurm.cpu.parts, len(pieces_of(corpus)))
        if recipe.clean.enabled:
            yield Job("scan", until("clean"), parts)
            yield Job("match", until("clean", "--match"))
            yield Job("clean", until("clean"), parts)
        if recipe.clean.enabled or not (recipe.tokenizer.name or recipe.model.init_from):  # or else `submit` does it
            yield Job("tokenizer", until("tokenizer"))
        yield Job("shard", until("shard"), parts)
        yield Job("manifest", until("shard"))
    yield Job("train", [["train", str(recipe_file)]])
    exports = [["export", recipe.out, "--out", f"{recipe.out}/export"]] * (recipe.model.family in (None, *FAMILIES))
    yield Job("export", [*exports, ["report", recipe.out]])


def options_of(job: Job, recipe: Recipe, folder: Path) -> list[str]:
    slurm, is_training, settings = recipe.slurm, job.is_training, job.settings_in(recipe)
    own = [word for option in settings.options or () for word in words_of(option)]
    names_gpus = NAMES_GPUS.search(" ".join(own))  # sbatch takes only one way of asking.
    options = {
        "job-name": f"{Path(recipe.out).name}-{job.name}",
        "chdir": folder,
        "output": f"{job.name}-%A-%a.log" if job.parts else f"{job.name}-%j.log",
        "open-mode": "append",
        "kill-on-invalid-dep": "yes",
        "array": job.parts and f"1-{job.parts}",
        "nodes": slurm.nodes if is_training else 1,
        "ntasks-per-node": recipe.train.ranks // slurm.nodes if is_training else 1,
        # Not per task, which would hide the node's other GPUs from NCCL.
        "gpus-per-node": is_training and not names_gpus and slurm.gpus,
        "cpus-per-task": settings.cores,
        "time": settings.time,
    }
    return ["--requeue", *(f"--{name}={value}" for name, value in options.items() if value), *own]


def script_of(job: Job, recipe: Recipe, folder: Path) -> str:
    settings = job.settings_in(recipe)
    # In a wrapper, this interpreter's path may mean nothing.
    program = (
        [*words_of(settings.wrapper), "fromzero"] if settings.wrapper else [sys.executable, "-P", "-m", "pipeline"]
    )
    templates = Environment(
        loader=FileSystemLoader(shipped_folder("launch")), trim_blocks=True, undefined=StrictUndefined
    )
    templates.filters |= {"quote": shlex.quote, "join_quoted": shlex.join}
    return templates.get_template("train.sbatch" if job.is_training else "job.sbatch").render(
        options=map(directive, re.split(r"\0(?=-)", "\0".join(options_of(job, recipe, folder)))),
        folder=str(Path.cwd()),
        setup=settings.setup,
        commands=[[*program, *command] for command in job.commands],
        parts=job.parts,
        fruitless=str(folder / "fruitless-tries"),
        checkpoints=f"{recipe.out}/{checkpoint.CHECKPOINTS}",
        stopped=Stopped.exit_code,
        lost=Lost.exit_code,
    )


def words_of(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UserError(
            f"{text!r}, in the recipe's slurm section, cannot be read ({error}). Mend its quotes."
        ) from None


def directive(option: str) -> str:
    """sbatch reads these lines itself: it knows double quotes and backslashes, and expands nothing."""
    if "\n" in option or "\r" in option:
        raise UserError(f"sbatch cannot take a line break, as in {option!r}. Use another name.")
    escaped = (re.sub(r'["\\]', r"\\\g<0>", word) for word in option.split("\0"))
    return " ".join(word if re.fullmatch(r"[\w%+,./:=@-]+", word) else f'"{word}"' for word in escaped)


def chain(submissions: list[list[str]]) -> tuple[list[str], list[str]]:
    """The jobs' ids, and the command that cancels them. All are submitted, or none is left in the queue."""
    ids: list[str] = []
    cancel: list[str] = []
    try:
        for *options, script in submissions:
            after = [f"--dependency=afterok:{ids[-1]}"] if ids else []
            job, _, cluster = call("sbatch", "--parsable", *options, *after, script).split()[-1].partition(";")
            ids.append(job)
            cancel = ["scancel", *[f"--clusters={cluster}"] * bool(cluster), *ids]
    except UserError:
        if cancel:
            call(*cancel)
        raise
    return ids, cancel


def call(*command: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True, env=outside_this_job())
    if result.returncode:
        raise UserError(f"{command[0]} failed: {result.stderr.strip()}. Check the recipe's slurm section.")
    return result.stdout
