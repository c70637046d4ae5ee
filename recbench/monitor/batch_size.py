"""The number of samples in a batch of any shape, where that is beyond doubt."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor

_MOST_PARTS = 64


def batch_size(batch: Any, of_loader: int | None = None, is_last: bool = False) -> int | None:
    """The size on which all its parts agree, and its loader too, if that has one.

    The first dimension alone proves little: it may count tokens, or time steps.
    """
    try:
        sizes = set(_sizes(batch))
    except Exception:  # A batch is the user's own object, which may hold itself or refuse to be read.
        return None
    size = sizes.pop() if len(sizes) == 1 else None
    if size is None or of_loader is None or size == of_loader or (is_last and size < of_loader):
        return size
    return None


def _sizes(part: Any) -> Iterator[int | None]:
    """None for a part that has samples, but does not show how many."""
    if isinstance(part, Tensor):
        yield from [part.size(0)] if part.ndim else []
    elif hasattr(type(part), "variable_stride_per_key"):  # TorchRec's KeyedJaggedTensor.
        yield None if part.variable_stride_per_key() else part.stride()
    elif hasattr(type(part), "lengths_or_none"):  # Its JaggedTensor.
        lengths = part.lengths_or_none()
        yield len(part.offsets()) - 1 if lengths is None else len(lengths)
    elif isinstance(part, list) and len(part) > _MOST_PARTS and not isinstance(part[0], Tensor):
        return  # Python objects, one for each sample or id. Looking at each would slow the step.
    elif isinstance(part, Mapping | list | tuple):
        for each in part.values() if isinstance(part, Mapping) else part:
            yield from _sizes(each)
    elif is_dataclass(part):
        for field in fields(part):
            yield from _sizes(getattr(part, field.name, None))
