"""Whole matrices from flat shards. Each is worked on once, by one rank, with two collectives for all of them."""

import math
from collections import defaultdict
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from pipeline.train.partition import Part, Shapes
from pipeline.train.ranks.world import World

MOST_STACKED_ELEMENTS = 1 << 26

# The names of matrices of one shape, which are worked on together.
Stack = tuple[str, ...]


def assign_owners(shapes: Shapes, parts: dict[str, list[Part]], ranks: int) -> dict[str, int]:
    """A matrix that is whole on one rank stays there. Each other one goes to the least busy of its holders."""
    work = [0] * ranks
    owners = {}
    for name in sorted(shapes, key=lambda name: (len(parts[name]) > 1, -math.prod(shapes[name]))):
        owners[name] = min((part.rank for part in parts[name]), key=work.__getitem__)
        work[owners[name]] += math.prod(shapes[name]) * min(shapes[name])
    return owners


class Owners:
    def __init__(self, shapes: Shapes, parts: list[Part], world: World) -> None:
        self.rank = world.rank
        self.parts: dict[str, list[Part]] = defaultdict(list)
        for part in parts:
            self.parts[part.name].append(part)
        owners = assign_owners(shapes, self.parts, world.size)
        names_by_shape: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name, shape in shapes.items():
            if owners[name] == world.rank:
                names_by_shape[shape].append(name)
        self.stacks: dict[Stack, tuple[int, ...]] = {}  # this rank's, with their matrices' shape
        for shape, names in names_by_shape.items():
            size = max(MOST_STACKED_ELEMENTS // math.prod(shape), 1)
            self.stacks |= {tuple(names[first : first + size]): shape for first in range(0, len(names), size)}
        # By the other rank: the parts that this one lends to an owner, and those that it borrows as one.
        self.lent: list[list[Part]] = [[] for _ in range(world.size)]
        self.borrowed: list[list[Part]] = [[] for _ in range(world.size)]
        travelling = [part for part in parts if part.rank != owners[part.name]]
        for part in travelling:
            if part.rank == world.rank:
                self.lent[owners[part.name]].append(part)
            elif owners[part.name] == world.rank:
                self.borrowed[part.rank].append(part)
        self.any_travel = bool(travelling)

    def transform(self, shard: Tensor, change: Callable[[Stack, Tensor], Tensor]) -> None:
        """Replaces this rank's share of the matrices, in place, with its share of what `change` makes of them."""
        pieces = {part: part.within(shard) for parts in self.parts.values() for part in parts if part.rank == self.rank}
        if self.any_travel:
            pieces |= exchange(pieces, self.lent, self.borrowed, shard)
        for stack, shape in self.stacks.items():
            own = [pieces[part] for name in stack for part in self.parts[name]]
            result = change(stack, torch.cat(own).view(-1, *shape)).flatten()
            torch.split_with_sizes_copy(result, [len(piece) for piece in own], out=own)
        if self.any_travel:
            for part, piece in exchange(pieces, self.borrowed, self.lent, shard).items():
                pieces[part].copy_(piece)


def exchange(
    pieces: dict[Part, Tensor], sent: list[list[Part]], received: list[list[Part]], like: Tensor
) -> dict[Part, Tensor]:
    sent_sizes, received_sizes = ([sum(part.size for part in parts) for parts in side] for side in (sent, received))
    outgoing = torch.cat([like[:0], *(pieces[part] for parts in sent for part in parts)])
    incoming = like.new_empty(sum(received_sizes))
    dist.all_to_all_single(incoming, outgoing, received_sizes, sent_sizes)
    arrived = [part for parts in received for part in parts]
    return dict(zip(arrived, incoming.split_with_sizes([part.size for part in arrived]), strict=True))
