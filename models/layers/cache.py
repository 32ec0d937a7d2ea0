"""Keys and values that generation keeps from one token to the next."""

import torch
from torch import Tensor

# Attention looks at a multiple of this many places, so that every shape stays the same for as many tokens.
SPAN_STEP = 64


class LayerCache:
    def __init__(self, shared: "Cache") -> None:
        self.shared = shared
        self.crossed: list[Tensor] = []  # the keys and values of a source

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        batch, heads, added, head_width = keys.shape
        shared = self.shared
        if added == shared.length:
            self.keys, self.values = keys.new_zeros(2, batch, heads, shared.capacity, head_width)
        self.keys.index_copy_(2, shared.places, keys)
        self.values.index_copy_(2, shared.places, values)
        return self.keys[:, :, : shared.span], self.values[:, :, : shared.span]


class Cache:
    """It takes whole prompts first, the shorter ones padded on the left, and then one token at a time."""

    def __init__(self, layers: int, capacity: int, length: int, padding: Tensor, dtype: torch.dtype) -> None:
        self.layers = [LayerCache(self) for _ in range(layers)]
        self.capacity, self.padding, self.dtype = capacity, padding[:, None], dtype
        self.length = self.span = length
        self.places = torch.arange(length, device=padding.device)  # (T,): where the new tokens go
        self.positions = (self.places - self.padding).clamp(min=0)  # (B, T)
        self.bias = self.hiding() if padding.any() else None  # (B, 1, T, span), to add to attention's scores
        self.is_settled = False
        self.source: tuple[Tensor, ...] = ()  # an encoder's output and mask

    def hiding(self) -> Tensor:
        """Padding sees itself, since a row that sees nothing would be NaN."""
        keys = torch.arange(self.span, device=self.places.device)
        first = torch.minimum(self.padding, self.places)[:, None, :, None]
        return torch.where((first <= keys) & (keys <= self.places[:, None]), 0.0, -torch.inf).to(self.dtype)

    def advance(self) -> bool:
        """Makes ready for one more token. Returns whether the last one's tensors still serve, changed in place."""
        self.length += 1
        if self.is_settled and self.bias is not None and self.length <= self.span:
            self.places += 1
            self.positions += 1
            self.bias[..., self.length - 1] = 0
            return True
        self.span = min(-(-self.length // SPAN_STEP) * SPAN_STEP, self.capacity)
        self.places = self.places.new_full((1,), self.length - 1)
        self.positions, self.bias, self.is_settled = self.places - self.padding, self.hiding(), True
        return False

    def keep(self, rows: list[int] | Tensor) -> None:
        """These rows go on, in this order. They may repeat, but not be more than before."""
        self.padding, self.is_settled = self.padding[rows], False
        self.source = tuple(each[rows] for each in self.source)
        for layer in self.layers:
            for held in (layer.keys, layer.values):
                held[: len(rows), :, : self.length] = held[rows, :, : self.length]
            layer.keys, layer.values = layer.keys[: len(rows)], layer.values[: len(rows)]
            layer.crossed = [each[rows] for each in layer.crossed]
