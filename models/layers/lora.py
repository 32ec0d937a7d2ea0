"""LoRA (Hu et al., 2021): the model's weights stay as they are, and chosen matrices gain a change of low rank."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.config import Lora
from models.layers.dropout import drop
from models.layers.linear import Linear
from models.layers.network import Network


class Adapted(nn.Module):
    """Stands in the place of a linear layer, whose parameters keep their names."""

    def __init__(self, layer: Linear, lora: Lora, shared_with: "Adapted | None") -> None:
        super().__init__()
        self.weight, self.bias, self.lora = layer.weight, layer.bias, lora
        down = shared_with.lora_down if shared_with else nn.Parameter(torch.empty(lora.rank, layer.in_features))
        self.lora_down: nn.Parameter = down
        self.lora_up = nn.Parameter(torch.empty(layer.out_features, lora.rank))

    def forward(self, x: Tensor) -> Tensor:
        low = F.linear(drop(x, self.lora.dropout * self.training), self.lora_down)
        return F.linear(x, self.weight, self.bias) + F.linear(low * self.lora.scale, self.lora_up)


def adapt(model: Network, lora: Lora) -> None:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.partition(".")[0] in lora.whole)
    for group in lora.groups:
        adapted = None
        for name in group:
            layer = model.get_submodule(name)
            assert isinstance(layer, Linear)
            model.set_submodule(name, adapted := Adapted(layer, lora, adapted))
