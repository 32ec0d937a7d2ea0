"""Seeing how a run went: the report, scores by checkpoint, the model card and the trackers."""

import json
import re
import shutil
import statistics
import struct
from html.parser import HTMLParser

import pytest
from jobs import train_all
from support import TINY, documents, invoke, metrics, refusal, report, settings, write_jsonl

from pipeline.evaluate import text as text_evaluation
from pipeline.train.checkpoints.checkpoint import checkpoint_folders

pytestmark = pytest.mark.xdist_group("report")

HOSTILE = "</script><script>alert(1)</script></pre>"


@pytest.fixture(scope="module")
def runs(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    other = write_jsonl(folder / "<b>other $x$.jsonl", documents(60, seed=3))
    base = TINY | {"data.train": corpus, "train.eval_every": 5, "sample": HOSTILE}
    tracked = base | {"trackers": "[tensorboard, wandb]"}
    jobs = [
        ("first", tracked | {"train.stop_at": 8}),
        ("first", tracked),
        ("second", base | {"seed": 1}),
        ("wider", base | {"model.width": 48, "tokenizer.vocab_size": 290, "trackers": "tensorboard"}),
        ("mixed", base | {"data.train": json.dumps([{"path": str(path), "weight": 1} for path in (corpus, other)])}),
    ]
    # A file stands where this run's tracker needs a folder.
    (folder / "wider").mkdir()
    for name in ("tensorboard", ".fromzero"):
        (folder / "wider" / name).write_text("run")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(folder))
        patch.setenv("WANDB_MODE", "offline")
        result = train_all([settings(job, {"out": folder / name}) for name, job in jobs])
    (folder / "printed.txt").write_text(result)
    return folder


class Page(HTMLParser):
    def __init__(self, *arguments):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        with open(report("report", *arguments)["out"]) as file:  # noqa: PTH123
            self.feed(file.read())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def test_the_report_needs_no_network_and_shows_text_as_text(runs, tmp_path):
    page = Page(runs / "first", runs / "mixed", "--out", tmp_path / "a.html")
    assert all(link.startswith("#") for link in page.links) and "script" not in page.tags
    assert page.tags.count("svg") == 9
    assert page.text.count(HOSTILE) == 2 and "<b>other $x$.jsonl" in page.text
    assert "not comparable" in page.text


def test_seeds_are_pooled_and_only_differing_keys_are_listed(runs, tmp_path):
    page = Page(runs / "first", runs / "second", runs / "wider", "--out", tmp_path / "a.html")
    scores = [metrics(runs / name)[-1]["val_bpb"] for name in ("first", "second")]
    assert f"{statistics.mean(scores):.4f} ± {statistics.stdev(scores):.4f}" in page.text
    assert "model.width" in page.text and "model.layers" not in page.text
    assert "not comparable" not in page.text  # Another tokenizer does not make other text.


def test_a_run_that_is_still_going_has_a_report(runs, tmp_path):
    run = shutil.copytree(runs / "second", tmp_path / "run")
    shutil.rmtree(run / "checkpoints")
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    for count in (0, 3):
        (run / "metrics.jsonl").write_text("".join(lines[:count]) + lines[count][:20])
        assert f"{count} of 20" in Page(run).text
    (tmp_path / "mine.html").write_text("mine")
    assert "did not write it" in refusal("report", run, "--out", tmp_path / "mine.html")
    assert "not a run" in refusal("report", tmp_path)


def test_all_scores_only_the_checkpoints_that_are_new(runs, tmp_path, monkeypatch):
    run = shutil.copytree(runs / "first", tmp_path / "run")
    aside = shutil.move(last := checkpoint_folders(run)[-1], tmp_path)
    assert [row["step"] for row in report("eval", run, "--all")["checkpoints"]] == [8, 11]
    shutil.move(aside, last)
    scored, evaluate = [], text_evaluation.evaluate
    monkeypatch.setattr(text_evaluation, "evaluate", lambda *given: scored.append(1) or evaluate(*given))
    rows = report("eval", run, "--all")["checkpoints"]
    assert (len(rows), len(scored)) == (3, 1)
    assert rows[-1] == {"step": 20} | report("eval", last)


def test_task_scores_reach_the_report_and_a_card_that_has_no_paths(runs, tmp_path):
    (tmp_path / "quiz.jsonl").write_text('{"query": "Ada", "choices": ["paints", "zzz"], "gold": 0}\n' * 2)
    rows = report("eval", runs / "mixed", "--all", "--tasks", tmp_path / "quiz.jsonl", "--limit", 2)["checkpoints"]
    accuracy = rows[-1]["tasks"]["quiz"]["acc"]
    assert f"{accuracy:.4g} at step 20" in Page(runs / "mixed").text
    invoke("export", runs / "mixed", "--out", tmp_path / "export")
    card = (tmp_path / "export" / "README.md").read_text()
    for expected in ("corpus.jsonl | 50.0%", f"quiz (first 2): acc | {accuracy:.4g}", "train.lr:", "model.width: 32"):
        assert expected in card
    assert f"{metrics(runs / 'mixed')[-1]['val_bpb']:.4f}" in card
    assert all(runs.parent.name.encode() not in path.read_bytes() for path in (tmp_path / "export").iterdir())


def test_a_model_that_is_no_run_is_compared_on_the_runs_own_text(runs, tmp_path):
    """The run's own export must get the run's own figures."""
    run, model = shutil.copytree(runs / "mixed", tmp_path / "run"), tmp_path / "model"
    invoke("export", run, "--out", model)
    ours, theirs = report("eval", run, model)["models"]
    assert theirs == pytest.approx(ours | {"model": str(model)})
    (tmp_path / "exam.jsonl").write_text('{"query": "Ada", "choices": ["paints", "zzz"], "gold": 0}\n' * 2)
    result = invoke("eval", model, run, "--tasks", tmp_path / "exam.jsonl")
    assert re.search(r"^exam acc +(\d) +\1$", result.stdout, re.MULTILINE) and "it/s" not in result.stderr
    page = Page(run, model, "--out", tmp_path / "a.html")
    assert page.text.count(f"{metrics(run)[-1]['val_bpb']:.4f}") == 2 and page.text.count(HOSTILE) == 3
    assert re.search(r"exam\s*acc\s*(\d) at step 20\s*\1\s", page.text)
    assert (tmp_path / "a.html").read_text().count("stroke-dasharray") == 4
    assert "another task or tokenizer" in refusal("report", runs / "wider", model, "--out", tmp_path / "b.html")


def test_tensorboard_reads_one_curve_across_a_resume(runs):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(runs / "first" / "tensorboard")).Reload()
    assert [each.step for each in events.Scalars("loss")] == list(range(1, 21))
    assert [each.value for each in events.Scalars("loss")] == pytest.approx(
        [m["loss"] for m in metrics(runs / "first")]
    )
    assert [each.step for each in events.Scalars("val_bpb")] == [5, 10, 15, 20]


def log_records(data):
    """LevelDB's log, after a header of 7 bytes: blocks of 32 KiB, in which a record may come in parts."""
    at, record = 7, b""
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield record
            record = b""


def test_wandb_gets_one_run_across_a_resume(runs):
    from wandb.proto.wandb_internal_pb2 import Record

    files, losses = sorted(runs.glob("first/wandb/offline-run-*/*.wandb")), {}
    for record in (Record.FromString(data) for path in files for data in log_records(path.read_bytes())):
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        losses |= {row["_step"]: row["loss"]} if row else {}
    assert len(files) == 2 and files[0].name == files[1].name
    assert losses == {line["step"]: line["loss"] for line in metrics(runs / "first")}


def test_a_failing_tracker_does_not_stop_training(runs):
    assert (runs / "printed.txt").read_text().count("has failed") == 1
    assert len(metrics(runs / "wider")) == 20
