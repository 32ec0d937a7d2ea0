"""Keys and values that generation keeps from one token to the next."""

import torch
from torch import Tensor


class LayerCache:
    def __init__(self, shared: "Cache") -> None:
        self.shared = shared

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        batch, heads, added, head_width = keys.shape
        stop = self.shared.length
        if added == stop:
            self.keys, self.values = keys.new_empty(2, batch, heads, self.shared.capacity, head_width)
        self.keys[:, :, stop - added : stop] = keys
        self.values[:, :, stop - added : stop] = values
        return self.keys[:, :, :stop], self.values[:, :, :stop]


class Cache:
    """It takes whole prompts first, then one position at a time. Shorter prompts are padded on the left."""

    def __init__(self, layers: int, capacity: int, padding: Tensor) -> None:
        self.layers = [LayerCache(self) for _ in range(layers)]
        self.capacity, self.length = capacity, 0
        self.padding = padding[:, None] if padding.any() else None
        self.visible: Tensor | None = None  # (B, 1, T, S), if there is padding

    def advance(self, added: int, device: torch.device) -> Tensor:
        """Returns the positions of the new tokens: (T,) or, with padding, (B, T)."""
        self.length += added
        places = torch.arange(self.length, device=device)
        new = places[self.length - added :]
        if self.padding is None:
            return new
        # Padding sees itself, since a row that sees nothing would be NaN.
        first_seen = torch.minimum(self.padding, new)[:, None, :, None]
        self.visible = (places <= new[:, None]) & (places >= first_seen)
        return (new - self.padding).clamp(min=0)

    def keep(self, rows: list[int]) -> None:
        self.padding = None if self.padding is None else self.padding[rows]
        for layer in self.layers:
            layer.keys, layer.values = layer.keys[rows], layer.values[rows]
