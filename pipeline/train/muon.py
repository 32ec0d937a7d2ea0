"""Muon on flat shards. Each matrix is orthogonalised once, by one rank, with two collectives for all of them."""

import math
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from pipeline.train.partition import Part, Shapes
from pipeline.train.world import World

# The quintics of Polar Express (Amsel et al., 2025), each of which draws singular values nearer to 1.
QUINTICS = [
    (8.1566, -22.4833, 15.8788),
    (4.0429, -2.8089, 0.5000),
    (3.8917, -2.7725, 0.5061),
    (3.2858, -2.3681, 0.4645),
    (2.3465, -1.7098, 0.4232),
]
# Up to this width a model learns as much from the first three, and they are a large share of its step.
NARROW, NARROW_ROUNDS = 128, 3
MOST_BATCHED_ELEMENTS = 1 << 26


def orthogonalise(matrices: Tensor) -> Tensor:
    """(N, rows, columns) to the same with singular values near 1, or larger for a layer that widens its input."""
    rows, columns = matrices.shape[1:]
    x = matrices.mT if rows > columns else matrices
    # The margin keeps rounding from lifting a value above 1, from where the quintics would diverge.
    x = x / (1.01 * torch.linalg.matrix_norm(x, keepdim=True) + 1e-7)
    for a, b, c in QUINTICS[: NARROW_ROUNDS if min(rows, columns) <= NARROW else None]:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    x = x * (math.sqrt(rows) / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-7))
    return x.mT if rows > columns else x


def assign_owners(shapes: Shapes, parts: dict[str, list[Part]], ranks: int) -> dict[str, int]:
    """A matrix that is whole on one rank stays there. Each other one goes to the least busy of its holders."""
    work = [0] * ranks
    owners = {}
    for name in sorted(shapes, key=lambda name: (len(parts[name]) > 1, -math.prod(shapes[name]))):
        owners[name] = min((part.rank for part in parts[name]), key=work.__getitem__)
        work[owners[name]] += math.prod(shapes[name]) * min(shapes[name])
    return owners


class Orthogonaliser:
    def __init__(self, shapes: Shapes, parts: list[Part], world: World) -> None:
        self.rank = world.rank
        self.parts: dict[str, list[Part]] = defaultdict(list)
        for part in parts:
            self.parts[part.name].append(part)
        owners = assign_owners(shapes, self.parts, world.size)
        self.names_by_shape: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name, shape in shapes.items():
            if owners[name] == world.rank:
                self.names_by_shape[shape].append(name)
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

    def __call__(self, shard: Tensor) -> None:
        """Replaces this rank's share of the updates, in place, with its share of their orthogonalised forms."""
        pieces = {part: part.within(shard) for parts in self.parts.values() for part in parts if part.rank == self.rank}
        if self.any_travel:
            pieces |= exchange(pieces, self.lent, self.borrowed, shard)
        for shape, names in self.names_by_shape.items():
            batch_size = max(MOST_BATCHED_ELEMENTS // math.prod(shape), 1)
            for first in range(0, len(names), batch_size):
                batch = [pieces[part] for name in names[first : first + batch_size] for part in self.parts[name]]
                result = orthogonalise(torch.cat(batch).view(-1, *shape)).flatten()
                torch.split_with_sizes_copy(result, [len(piece) for piece in batch], out=batch)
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
