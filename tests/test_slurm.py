"""`submit` and `srun`, on a real Slurm."""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from jobs import FROMZERO, needs_root, steps_logged, train_all, until
from support import (
    ROOT,
    TINY,
    assert_same_run,
    documents,
    fromzero,
    hub_file,
    invoke,
    metrics,
    refusal,
    report,
    settings,
    spawn,
    stock,
    write_jsonl,
)

from pipeline.cluster.slurm import first_host, outside_this_job, task_as_rank, tasks_by_node
from pipeline.train.checkpoints.checkpoint import newest


def test_slurms_lists_are_read():
    hosts = ["gpu[03-05,07],big1", "big1,gpu[1-2]", "r[2-3]n[08,10].lab"]
    assert list(map(first_host, hosts)) == ["gpu03", "big1", "r2n08.lab"]
    assert tasks_by_node("2(x3),1") == [2, 2, 2, 1]


def test_a_dry_run_shows_each_kind_of_jobs_own_settings(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    (tmp_path / "r.yaml").write_text(
        "slurm:\n  nodes: 4\n  gpus: 8\n  time: 12:00:00\n  options: [-p gpu, --comment='a b']\n"
        "  setup: [module load cuda]\n  wrapper: apptainer exec --nv '$my image.sif'\n"
        "  cpu:\n    time: 30\n    options: [--partition=cpu]\n"
    )
    recipe = tmp_path / "r.yaml", f"data.train={corpus}", f"out={tmp_path / 'run'}", "clean=true"
    scripts = report("submit", *recipe, "--dry-run")["scripts"]
    assert list(scripts) == ["scan", "match", "clean", "tokenizer", "shard", "manifest", "train", "export"]
    for line in (
        "--nodes=4",
        "--gpus-per-node=8",
        "--ntasks-per-node=8",
        "--time=12:00:00",
        "-p gpu",
        '"--comment=a b"',
    ):
        assert f"#SBATCH {line}\n" in scripts["train"] and line not in scripts["shard"]
    assert all(f"#SBATCH {line}\n" in scripts["shard"] for line in ("--array=1-1", "--time=30", "--partition=cpu"))
    assert all("module load cuda\n" in each and "--nv '$my image.sif' fromzero" in each for each in scripts.values())
    assert "#SBATCH" in invoke("submit", *recipe, "--dry-run").stdout
    assert "even width" in refusal("submit", *recipe, "model.width=33", "--dry-run")
    assert not (tmp_path / "run").exists()


def test_a_kind_of_gpu_is_asked_for_once_and_only_for_training(corpus, tmp_path):
    given = {"data.train": corpus, "out": tmp_path, "slurm.gpus": 2, "slurm.options": "--gres=gpu:a100:2"}
    scripts = report("submit", *settings(TINY, given), "--dry-run")["scripts"]
    assert re.findall(r"#SBATCH (--g.*)", "".join(scripts.values())) == ["--gres=gpu:a100:2"]
    assert "--gres" in scripts["train"]


def test_a_given_address_is_used_but_not_passed_on_to_a_new_job(monkeypatch):
    for name in ("STEP_NUM_TASKS", "JOB_ID", "STEP_ID", "STEP_TASKS_PER_NODE"):
        monkeypatch.setenv(f"SLURM_{name}", "1")
    for name in ("PROCID", "LOCALID", "NODEID", "STEP_NODELIST"):
        monkeypatch.setenv(f"SLURM_{name}", "0")
    monkeypatch.setenv("MASTER_ADDR", "192.0.2.1")
    assert task_as_rank()["MASTER_ADDR"] == "192.0.2.1" and "MASTER_ADDR" not in outside_this_job()


def test_only_fruitless_tries_in_a_row_end_the_requeueing(corpus, tmp_path):
    """The script, with an srun that is always stopped, and saves when it is told to."""
    stand_ins = "srun() { $SAVE; return 75; }; scontrol() { echo JobState=RUNNING; }; SLURM_JOB_END_TIME=1"
    script = report("submit", *settings(TINY, {"data.train": corpus, "out": tmp_path}), "--dry-run")["scripts"]["train"]
    Path(re.search("--chdir=(.*)", script)[1]).mkdir(parents=True)

    def requeues(save):
        command = "bash", "-c", f"{stand_ins}; SAVE='{save}'\n{script}"
        return "Requeueing" in spawn(*command, exit_code=75).stderr

    saving = f"mkdir -p {tmp_path}/checkpoints/step-1"
    assert list(map(requeues, [":", ":", ":", saving, ":", ":", ":", ":"])) == [*[True] * 7, False]


@pytest.fixture(scope="module")
def cluster():
    if not shutil.which("slurmctld"):
        pytest.skip("needs Debian's slurmctld, slurmd, slurm-client and munge")
    # A socket's path must be short, so it is not under pytest's folder.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        try:
            spawn(ROOT / "tests" / "slurm.sh", "start", folder)
            patch.setenv("PATH", f"{folder}/bin:{os.environ['PATH']}")
            yield
        finally:
            spawn(ROOT / "tests" / "slurm.sh", "stop", folder)


def queue():
    return spawn("squeue", "--noheader", "--format=%i %T %r").stdout


def logs(run):
    return "".join(path.read_text() for path in sorted(run.glob("slurm/*/*.log")))


@needs_root
@pytest.mark.slow
@pytest.mark.xdist_group("slurm")
class TestOnSlurm:
    def test_srun_needs_no_torchrun(self, cluster, shards_folder, tmp_path):
        recipe = settings(TINY, {"data.train": shards_folder})
        spawn("srun", "--ntasks=2", *FROMZERO, "train", *recipe, f"out={tmp_path / 'srun'}")
        train_all([[*recipe, f"out={tmp_path / 'torchrun'}"]], ranks=2)
        assert newest(tmp_path / "srun").state.ranks == 2
        assert_same_run(tmp_path / "srun", tmp_path / "torchrun")

    def test_an_interactive_shell_is_no_rank_and_leaves_no_trace_in_the_jobs_that_it_starts(self, cluster, tmp_path):
        (tmp_path / "size.py").write_text(
            "import sys\nfrom pipeline.cluster import slurm\n"
            "print(sys.argv[1], slurm.task_as_rank().get('WORLD_SIZE'), 'SLURM_PTY_PORT' in slurm.outside_this_job())"
        )
        ask = f"{sys.executable} {tmp_path / 'size.py'}"
        typed = f"{ask} shell </dev/null; srun --overlap --ntasks=2 {ask} task"
        printed = spawn("script", "-qec", f"srun --ntasks=2 --pty bash -c '{typed}'", "/dev/null", input="").stdout
        assert re.findall(r"\w+ \w+ False", printed) == ["shell None False", *["task 2 False"] * 2], printed

    def test_raw_text_reaches_an_export_through_pre_emption_and_the_time_limit(self, cluster, tmp_path):
        (folder := tmp_path / """a b $HOME $(touch x) "c" 'd' #e""").mkdir()
        write_jsonl(folder / "text $0.jsonl", documents(400, sentences=90) * 8)
        changes = {"train.steps": "null", "train.minutes": 1.1, "train.ranks": 2, "slurm.time": 1, "clean": "true"}
        recipe = settings(TINY, changes, {"data.train": "text $0.jsonl", "out": "my $run", "slurm.cpu.cores": 1})
        jobs = json.loads(fromzero("submit", *recipe, "--json", cwd=folder).stdout)["jobs"]
        run = folder / "my $run"
        until(lambda: steps_logged(run) > 5 or not queue(), 400, pause=0.5)
        assert queue(), logs(run)
        spawn("srun", "--partition=urgent", "--ntasks=2", "true")
        until(lambda: not queue(), 400, pause=1)
        assert len(jobs) == 8 and len(list(run.glob("slurm/*/shard-*.log"))) >= 1
        assert "Stopped by SIGTERM, and saved" in logs(run), logs(run)
        assert "Stopped by the job's time limit, and saved" in logs(run), logs(run)
        assert [line["step"] for line in metrics(run)] == list(range(1, newest(run).position.step + 1))
        assert newest(run).position.finished and stock(run / "export")
        assert report("inspect", run / "shards")["documents"] == 400
        assert {path.name for path in folder.iterdir()} == {"text $0.jsonl", "my $run"}

    def test_a_job_whose_time_is_cut_goes_on_and_a_cancelled_one_does_not(self, cluster, corpus, tmp_path, monkeypatch):
        hub_file("openai-community/gpt2")
        recipe = settings(TINY, {"data.train": corpus, "out": tmp_path, "train.steps": 10**6, "tokenizer.name": "gpt2"})
        # Only the submitting command can download, and the jobs must not need its cache.
        recipe += [f"slurm.setup=export HF_HOME={Path(tmp_path, 'slurm', 'empty')}", "slurm.options=--partition=main"]
        monkeypatch.setenv("SBATCH_PARTITION", "absent")
        jobs = report("submit", *recipe)["jobs"]
        until(lambda: steps_logged(tmp_path) or not queue(), 200, pause=0.5)
        spawn("scontrol", "update", f"JobId={jobs[-2]['id']}", "EndTime=now+2")
        until(lambda: b"resumed" in (tmp_path / "metrics.jsonl").read_bytes() or not queue(), 200, pause=1)
        assert queue(), logs(tmp_path)
        spawn("scancel", jobs[-2]["id"])
        until(lambda: not queue(), 90, pause=1)
        assert newest(tmp_path).position.step == steps_logged(tmp_path), logs(tmp_path)
        assert logs(tmp_path).count("Requeueing") == 1

    def test_a_refused_job_leaves_none_in_the_queue(self, cluster, corpus, tmp_path):
        recipe = settings(TINY, {"data.train": corpus, "out": tmp_path, "slurm.options": "--partition=absent"})
        assert "invalid partition" in refusal("submit", *recipe, "slurm.cpu.options=--hold").lower()
        assert not queue()
