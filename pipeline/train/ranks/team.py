"""Messages between the ranks, through a key-value store.

Unlike collectives, they work from any thread, before there is a process group, and after a rank has failed.
"""

import json
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from uuid import uuid4

import torch.distributed as dist

from pipeline.errors import Lost
from pipeline.train.ranks.world import LOOPBACK, World

# Set by `run`: ranks on one machine then meet in this file, and no port is opened for it.
MEETING_FILE = "FROMZERO_MEETING_FILE"
LONGEST_PAUSE = 0.1


class Team:
    def __init__(self, world: World, patience: float) -> None:
        """Waits up to `patience` seconds for every rank to arrive."""
        self.world = world
        self.is_over = False
        try:
            self.store = self.meet(timedelta(seconds=patience))
        except dist.DistError as error:
            host, port = world.master
            raise Lost(f"Rank {world.rank} cannot reach rank 0's machine, {host}:{port} ({error}).") from None

    def meet(self, timeout: timedelta) -> dist.Store:
        world, name = self.world, uuid4().hex
        if world.size == 1:
            return dist.HashStore()
        store: dist.Store
        if path := os.environ.get(MEETING_FILE):
            store = dist.FileStore(path, -1)
        elif os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            # torchrun's store only tells of ours: a last save must be able to outlive torchrun.
            own = tcp_store(world, 0, timeout) if world.leads else None
            port = self.learn(dist.TCPStore(*world.master, timeout=timeout), str(own and own.port), timeout)
            store = own or tcp_store(world, int(port), timeout)
        else:
            store = tcp_store(world, world.master[1], timeout)
        return dist.PrefixStore(self.learn(store, name, timeout), store)

    def learn(self, store: dist.Store, word: str, timeout: timedelta) -> str:
        """Every rank gets the leader's word, even from a store that still has the keys of an earlier start."""
        world, own, seconds = self.world, uuid4().hex, timeout.total_seconds()
        store.set(f"hello/{world.rank}", own)
        absent = set(range(1, world.size))

        def everyone_has_it() -> bool:
            for rank in list(absent):
                if store.check([f"{own}/present/{rank}"]):
                    absent.remove(rank)
                elif store.check([f"hello/{rank}"]):
                    store.set(f"answer/{store.get(f'hello/{rank}').decode()}", f"{own} {word}")
            return not absent

        if not self.wait(everyone_has_it if world.leads else lambda: store.check([f"answer/{own}"]), seconds):
            raise Lost(f"Rank {min(absent) if world.leads else 0} did not join within {seconds:.0f} seconds.")
        if not world.leads:
            leader, word = store.get(f"answer/{own}").decode().split()
            store.set(f"{leader}/present/{world.rank}", "")
        return word

    def wait(self, condition: Callable[[], bool], seconds: float = float("inf")) -> bool:
        """By polling, since a blocking call would hold up signals and the store's other users."""
        pause, deadline = 0.001, time.monotonic() + seconds
        while not condition():
            if self.is_over:
                raise Lost("The job has ended.")
            if time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)
        return True

    def post(self, key: str, value: Any = None) -> None:
        self.store.set(key, json.dumps(value))

    def has(self, *keys: str) -> bool:
        return self.store.check(list(keys))

    def read(self, key: str) -> Any:
        self.wait(lambda: self.has(key))
        return json.loads(self.store.get(key))

    def from_leader(self, topic: str, make: Callable[[], Any]) -> Any:
        """Only the leader calls `make`. Every rank gets the result."""
        if self.world.leads:
            self.post(topic, make())
        return self.read(topic)

    def decide(self, topic: str, own: Any, decision: Callable[[list[Any]], Any]) -> Any:
        """The leader decides from what every rank brings. Every rank gets the result."""
        keys = [f"{topic}/{rank}" for rank in range(self.world.size)]
        self.post(keys[self.world.rank], own)

        def collect() -> Any:
            brought = list(map(self.read, keys))
            for key in keys:
                self.store.delete_key(key)
            return decision(brought)

        return self.from_leader(topic, collect)

    def leave(self) -> None:
        """The leader goes last, since the store may end with it."""
        self.post(f"left/{self.world.rank}")
        if self.world.leads:
            self.wait(lambda: self.has(*(f"left/{rank}" for rank in range(self.world.size))))


def tcp_store(world: World, port: int, timeout: timedelta) -> dist.TCPStore:
    """The leader serves it, and the others connect."""
    host = world.master[0] if world.spans_nodes else LOOPBACK
    if not world.leads:
        return dist.TCPStore(host, port, timeout=timeout)
    descriptor = None
    if not world.spans_nodes:  # Left to itself, the store listens on every interface.
        listener = socket.create_server((LOOPBACK, port))
        port, descriptor = listener.getsockname()[1], listener.detach()
    return dist.TCPStore(host, port, None, True, timeout, wait_for_workers=False, master_listen_fd=descriptor)
