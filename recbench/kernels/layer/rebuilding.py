"""Has autograd forget a tensor, whoever saves it, and rebuild it when the backward pass asks."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


def rebuilding(tensor: Tensor, rebuild: Callable[[], Tensor]) -> saved_tensors_hooks:
    """Inside it, views of `tensor` are saved as their place in it. `rebuild` must give the same values and layout."""
    hooks = _Hooks(tensor, rebuild)
    return saved_tensors_hooks(hooks.pack, hooks.unpack)


class _Hooks:
    """Only the saved tensors refer to this, so what it rebuilt is freed with the last of them."""

    def __init__(self, tensor: Tensor, rebuild: Callable[[], Tensor]) -> None:
        self._storage, self._dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self._rebuild = rebuild
        self._rebuilt: Tensor | None = None

    def pack(self, saved: Tensor) -> Any:
        if saved.layout == torch.strided and saved.dtype == self._dtype and saved.untyped_storage() is self._storage():
            return saved.shape, saved.stride(), saved.storage_offset()
        return saved.detach()  # An op's own output would otherwise form a cycle with its node.

    def unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        if self._rebuilt is None:
            self._rebuilt = self._rebuild()
        return self._rebuilt.as_strided(*packed)
