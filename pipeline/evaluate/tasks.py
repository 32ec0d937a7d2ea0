"""`eval --tasks`: our models under lm-evaluation-harness."""

import io
import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import cached_property, partialmethod
from typing import Any

import numpy as np
import torch
from lm_eval import evaluator
from lm_eval.api.model import TemplateLM
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from pipeline.console import progress
from pipeline.errors import UserError
from pipeline.evaluate.generate import Sampling, Writer
from pipeline.evaluate.task_files import is_task_file, task_of
from pipeline.evaluate.text import BATCH_TOKENS
from pipeline.formats.stored import StoredModel
from pipeline.objectives.heldout import groups, stacked

GENERATION_BATCH = 16
# The harness's own default.
MOST_GENERATED_TOKENS = 256


class HarnessModel(TemplateLM):
    def __init__(self, stored: StoredModel) -> None:
        super().__init__()
        self.stored, self.context = stored, stored.config.max_context

    @cached_property
    def writer(self) -> Writer:
        return Writer(self.stored)

    @property
    def eot_token_id(self) -> int:
        return self.stored.tokenizer.end_id

    @property
    def prefix_token_id(self) -> int:
        return self.stored.lead_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        has_start = self.stored.config.start_id is not None and add_special_tokens is not False
        return [self.stored.lead_id] * has_start + self.stored.tokenizer.encode(string)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm=True)

    @torch.inference_mode()
    def _loglikelihood_tokens(self, requests: list[Any], **options: Any) -> list[tuple[float, bool]]:
        """Requests that differ only in their last token, as single-letter choices do, share a pass."""
        model, askers = self.writer.model, defaultdict(list)
        for index, (_text, given, wanted) in enumerate(requests):
            ids = ((given or [self.prefix_token_id]) + wanted)[-self.context - 1 :]
            askers[tuple(ids[:-1]) or (self.prefix_token_id,)].append((index, wanted[-self.context :]))
        inputs, device = sorted(askers, key=len, reverse=True), model.device
        results = [(0.0, True)] * len(requests)
        with progress("tasks") as show:
            for group in groups(list(map(len, inputs)), BATCH_TOKENS[device.type]):
                rows = inputs[group]
                hidden = model.hidden(stacked(list(map(np.array, rows))).to(device))
                asked = [(row, len(ids), *each) for row, ids in enumerate(rows) for each in askers[ids]]
                states = torch.cat([hidden[row, end - len(wanted) : end] for row, end, _, wanted in asked])
                targets = torch.tensor([token for *_, wanted in asked for token in wanted], dtype=torch.int64)
                sizes = [len(wanted) for *_, wanted in asked]
                nats, is_best = (each.cpu().split(sizes) for each in model.head.judge(states, targets.to(device)))
                for (_row, _end, index, _wanted), own_nats, own_is_best in zip(asked, nats, is_best, strict=True):
                    results[index] = -own_nats.sum().item(), bool(own_is_best.all())
                show(min(group.stop / len(inputs), 1), f"{min(group.stop, len(inputs)):,} of {len(inputs):,} texts")
        return results

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        owners, windows = [], []
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.context, 1):
                owners.append(index)
                windows.append((None, *make_disjoint_window(window)))
        scores = [score for score, _ in self._loglikelihood_tokens(windows)]
        return np.bincount(np.array(owners, int), scores, len(requests)).tolist()

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        alike = defaultdict(list)
        for index, request in enumerate(requests):
            alike[repr(request.args[1])].append(index)
        results = [""] * len(requests)
        for indices in alike.values():
            options = requests[indices[0]].args[1]
            most = min(options.get("max_gen_toks") or MOST_GENERATED_TOKENS, self.context - 1)
            temperature = options.get("temperature", 1.0 if options.get("do_sample") else 0.0)
            temperature *= options.get("do_sample", True)
            sampling = Sampling(temperature, options.get("top_k"), options.get("top_p", 1.0), 0, most)
            stops = [until] if isinstance(until := options.get("until") or [], str) else until
            for first in range(0, len(indices), GENERATION_BATCH):
                batch = indices[first : first + GENERATION_BATCH]
                prompts = [self.writer.ids_of(requests[index].args[0])[most - self.context :] for index in batch]
                for index, new in zip(batch, self.writer.write(prompts, sampling, first, stops), strict=True):
                    results[index] = new.text
        return results


def run_tasks(stored: StoredModel, names: Sequence[str], limit: int | None, shots: int | None) -> dict[str, Any]:
    """Each task's metrics, by its name."""
    stored.require("--tasks", "next_token")
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    tqdm.__init__ = partialmethod(tqdm.__init__, disable=True)
    evaluator.get_git_commit_hash = lambda: None  # Outside a repository, git would print an error.
    own = [name for name in names if not is_task_file(name)]
    manager = TaskManager(include_defaults=bool(own))  # Its index of built-in tasks takes seconds.
    if unknown := [name for name in own if name not in manager.all_tasks]:
        raise UserError(f"{unknown[0]!r} is no task, and no .yaml or .jsonl file. `lm_eval ls tasks` lists the tasks.")
    tasks = [name if name in own else task_of(name) for name in names]
    try:
        with redirect_stdout(io.StringIO()):
            results = evaluator.simple_evaluate(
                HarnessModel(stored),
                tasks=tasks,
                task_manager=manager,
                num_fewshot=shots,
                limit=limit,
                bootstrap_iters=1000,
                log_samples=False,
            )["results"]
    except (ConnectionError, FileNotFoundError, KeyError) as error:
        raise UserError(
            f"The tasks {', '.join(names)} cannot be loaded ({type(error).__name__}: {error}). "
            "A built-in one needs the hub for its data. Check the network, or the task's file."
        ) from None
    return {
        task: {name.removesuffix(",none"): float(value) for name, value in row.items() if is_metric(name, value)}
        for task, row in results.items()
    }


def is_metric(name: str, value: Any) -> bool:
    return "," in name and isinstance(value, int | float)
