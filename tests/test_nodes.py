"""Two nodes, each a network namespace, joined by one link."""

import os
import re
from contextlib import ExitStack, contextmanager

import pytest
from jobs import namespace, needs_root, running, steps_logged, train_all
from support import BIN, ROOT, TINY, assert_same_run, settings, spawn

pytestmark = [pytest.mark.slow, needs_root]


def test_a_cut_link_ends_both_nodes_and_they_finish_when_started_again(shards_folder, tmp_path):
    changes = {"train.steps": 300, "model.dropout": 0.1, "checkpoint.every_steps": 10, "train.hang_minutes": 0.5}
    recipe = settings(TINY, changes, {"data.train": shards_folder, "out": tmp_path / "run"})
    job = {"NODES": 2, "MASTER_ADDR": "192.0.2.1", "RANKS_PER_NODE": 1, "RESTARTS": 0, "OMP_NUM_THREADS": 1}
    job["PATH"] = f"{BIN}:{os.environ['PATH']}"
    with namespace("first") as first, namespace("second") as second:
        spawn(*first, "ip", "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", second[-1])
        for number, node in enumerate((first, second), 1):
            spawn(*node, "ip", "address", "add", f"192.0.2.{number}/24", "dev", "wire")
            spawn(*node, "ip", "link", "set", "wire", "up")

        @contextmanager
        def both():
            with ExitStack() as stack:
                script = ROOT / "launch" / "torchrun.sh"
                commands = [(*node, script, *recipe) for node in (first, second)]
                yield [stack.enter_context(running(*each, NODE_RANK=n, **job)) for n, each in enumerate(commands)]

        with both() as nodes:
            nodes[0].reach(lambda: steps_logged(tmp_path / "run") > 25)
            spawn(*second, "ip", "link", "set", "wire", "down")
            assert [node.finish(seconds=30 + 30) for node in nodes] == [1, 1]
            assert re.search(r"All-reduce bandwidth over 2 ranks: [\d.]+ GB/s", nodes[0].printed)
            assert "nothing is heard from rank 1" in nodes[0].printed
            assert "rank 0, on 192.0.2.1, is dead or cut off" in nodes[1].printed
        spawn(*second, "ip", "link", "set", "wire", "up")
        with both() as nodes:
            assert [node.finish() for node in nodes] == [0, 0], nodes[0].printed
    train_all([[*recipe, f"out={tmp_path / 'unbroken'}"]], ranks=2)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
