"""Tensors that lie in one buffer, so that they are pinned, moved and recorded as one.

Nothing notes that they are packed. It is read from the tensors each time, so no change to them can outdate it.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

_ALIGNMENT = 256
"""In bytes, as from cudaMalloc. Vectorised and compiled kernels count on aligned inputs."""

copy_streams: dict[int, set[Any]] = {}
"""For each of a loader's slots that is in use: the streams that may be copying from it."""


class Place(NamedTuple):
    """Where a tensor lies in a buffer."""

    dtype: torch.dtype
    offset: int
    """In elements of that type, as are the strides."""
    shape: tuple[int, ...]
    strides: tuple[int, ...] = ()
    """Empty if it is contiguous."""

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def within(self, buffer: Tensor) -> Tensor:
        """Not a view: those share a version, so autograd would take a change to one for a change to all."""
        tensor = buffer.new_empty(0, dtype=self.dtype)
        return tensor.set_(buffer.untyped_storage(), self.offset, self.shape, self.strides)


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def packed_size(tensors: Iterable[Tensor]) -> int:
    return sum(aligned(tensor.nbytes) for tensor in tensors)


def buffer_of(tensors: Sequence[Tensor]) -> Tensor | None:
    """The bytes that hold them all and nothing else, if they are packed."""
    if not tensors:
        return None
    storage = tensors[0].untyped_storage()
    if any(tensor.untyped_storage() is not storage for tensor in tensors) or storage.nbytes() > packed_size(tensors):
        return None
    return tensors[0].new_empty(0, dtype=torch.uint8).set_(storage)


class Packer:
    """Fills a buffer from its start."""

    def __init__(self, buffer: Tensor) -> None:
        self.buffer, self.used = buffer, 0

    def empty(self, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        tensor = Place(dtype, self.used // dtype.itemsize, shape).within(self.buffer)
        self.used += aligned(tensor.nbytes)
        return tensor

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() is self.buffer.untyped_storage()

    def add(self, tensor: Tensor) -> Tensor:
        return self.empty(tensor.dtype, tensor.shape).copy_(tensor)

    def place(self, tensor: Tensor) -> Place:
        return Place.of(tensor if self.holds(tensor) else self.add(tensor))

    def has_room(self, size: int) -> bool:
        return self.used + size <= len(self.buffer)


_packer: ContextVar[Packer | None] = ContextVar("packer", default=None)


@contextmanager
def filling(packer: Packer | None) -> Iterator[None]:
    token = _packer.set(packer)
    try:
        yield
    finally:
        _packer.reset(token)


def empty_ids(count: int) -> Tensor:
    """For a source to write into. While a buffer is being filled, they lie in that, which saves copying them."""
    if (packer := _packer.get()) and packer.has_room(count * torch.int64.itemsize):
        return packer.empty(torch.int64, (count,))
    return torch.empty(count, dtype=torch.int64, device="cpu")


def transfer(buffer: Tensor, device: torch.device, non_blocking: bool, stream: torch.Stream | None) -> Tensor:
    """A copy in memory of the current stream. It is made on `stream`, if there is one."""
    if stream is None:
        return buffer.to(device, non_blocking=non_blocking)
    moved = torch.empty_like(buffer, device=device)
    stream.wait_stream(torch.accelerator.current_stream(device))  # It may still be using that memory.
    with stream:
        return moved.copy_(buffer, non_blocking=non_blocking)


def note_copy(device: torch.device, stream: torch.Stream | None) -> None:
    """Torch's allocator does not watch the slots. Any of them may be a source, as a batch can hold views of others."""
    if copy_streams and device.type == "cuda":
        stream = stream or torch.cuda.current_stream(device)
        for streams in list(copy_streams.values()):
            streams.add(stream)
