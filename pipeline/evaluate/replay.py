"""Runs a computation again on the same tensors, with none of the Python round its operations.

It is to a CPU what a CUDA graph is to a GPU. One token's pass is mostly modules, views and allocations otherwise.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def storages(values: Iterable[Any]) -> set[int]:
    return {value.untyped_storage().data_ptr() for value in values if isinstance(value, Tensor)}


class Replay(TorchFunctionMode):
    """`compute` must take the same path each time, and its inputs must change only in place."""

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []
        with self:
            self.result = compute()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(function, *args, **kwargs or {})
        result, name = call(), function.__name__
        outputs = result if isinstance(result, tuple | list) else [result]
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            self.calls.append(call)
        # A view follows its base by itself.
        elif storages(outputs) - storages(args):
            self.calls.append(writing_into(result, call))
        return result

    def again(self) -> Tensor:
        for call in self.calls:
            call()
        return self.result


def writing_into(result: Any, call: partial) -> Callable[[], object]:
    name = call.func.__name__
    if isinstance(result, Tensor) and name in WITH_OUT:
        return partial(WITH_OUT[name], *call.args, **call.keywords, out=result)
    if isinstance(result, Tensor):
        return lambda: result.copy_(call())
    return lambda: [old.copy_(new) for old, new in zip(result, call(), strict=True)]


# These can write where they are told, which saves a copy.
WITH_OUT: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "cat": torch.cat,
    "bmm": torch.bmm,
    "linear": torch.nn.functional.linear,
}
