"""fromzero, with the faults that a run's `faults.json` asks for: a list of a kind, a rank and some steps."""

import json
import os
import signal
import time
from pathlib import Path

from pipeline.cli import main
from pipeline.train import loop
from pipeline.train.checkpoints.saving import Saver
from pipeline.train.engine import Engine
from pipeline.train.ranks.team import Team
from pipeline.train.ranks.watchdog import Watchdog
from pipeline.train.validation import Validation

due = set()


def crash():
    raise ValueError("a bug on one rank")


ACTIONS = {
    "hang": lambda: time.sleep(1000),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "die": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "crash": crash,
}


def send(number):
    os.killpg(0, number)
    time.sleep(0.5)  # for some thread to take it


def slow_down_the_store():
    """The watchdog's next question takes seconds, as over a slow link, which it spends in torch's own code."""
    has = Team.has

    def slowly(team, *keys):
        deadline = time.monotonic() + 2 * (keys == ("ending",))
        while time.monotonic() < deadline:
            has(team, *keys)
        return has(team, *keys)

    Team.has = slowly
    time.sleep(0.6)


def before(owner, name, kind, action):
    original = getattr(owner, name)

    def preceded(*arguments):
        if kind in due:
            action()
        return original(*arguments)

    setattr(owner, name, preceded)


def install():
    accumulate, backward = loop.accumulate, Engine.backward

    def faulty_accumulate(engine, batch, recipe, step):
        path = Path(f"{recipe.out}.faults.json")
        try:
            faults = json.loads(path.read_text())
        except FileNotFoundError:  # Another rank may delete it at any moment.
            faults = []
        due.clear()
        due.update(kind for kind, rank, steps in faults if rank == engine.world.rank and step in steps)
        for kind in due & ACTIONS.keys():
            path.unlink()  # Not again after a restart.
            ACTIONS[kind]()
        return accumulate(engine, batch, recipe, step)

    def faulty_backward(engine, loss, targets):
        return backward(engine, loss * (float("nan") if "nan" in due else 1e5 if "spike" in due else 1), targets)

    loop.accumulate, Engine.backward = faulty_accumulate, faulty_backward
    before(Validation, "__call__", "signal in evaluation", lambda: send(signal.SIGUSR1))
    before(Team, "leave", "slow store", slow_down_the_store)
    before(Watchdog, "tell_everyone", "signal in farewell", lambda: send(signal.SIGTERM))
    before(Saver, "save", "signal in save", lambda: send(signal.SIGTERM))


if __name__ == "__main__":
    install()
    main()
