"""Torch's loader, with workers that write their batches into slots of shared memory.

The slots are mapped and page-locked once. Only a batch's layout crosses the queue, and the device copies from the slot.
"""

import mmap
import os
import select
import weakref
from collections import deque
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from multiprocessing.context import ForkContext
from multiprocessing.queues import Queue
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torch.utils.data.dataloader import _BaseDataLoaderIter, _MultiProcessingDataLoaderIter

from recbench.data.batch import Batch
from recbench.data.packing import Packer, copy_streams, filling, packed_size
from recbench.errors import UsageError

Position = tuple[int, int]
"""The epoch, and the index in it."""

_BATCHES_HELD = 8
"""How many a consumer can hold in their slots. The balancer has three, and a pipeline up to three more."""
_ROOM_TO_GROW, _SPARE_BYTES = 1.25, 2**20
_PORTABLE = 1
"""The flag for cudaHostRegister."""


@dataclass(eq=False)
class Batches(Dataset[Batch]):
    data: Any
    make: Callable[[int, int], Batch]
    pin_for: torch.device | None
    in_place: bool
    """Whether `make` may write straight into a slot, since it keeps nothing of what it has made."""

    def __getitem__(self, position: Position) -> Batch:
        return self.make(*position)

    @cached_property
    def slot_size(self) -> int:
        """Making a batch here also fills the source's caches, which the workers then inherit."""
        size = int(packed_size(self.make(0, 0)._parts()[0]) * _ROOM_TO_GROW) + _SPARE_BYTES
        return size - size % mmap.PAGESIZE


class SlotLoader(DataLoader):
    """Of `Batches`. It keeps DataLoader's arguments, as Lightning makes a loader again to predict."""

    def then(self, change: Callable[[Batch], Batch]) -> "SlotLoader":
        """Another loader, which changes each batch where it is made."""
        loader, batches = copy(self), self.dataset
        assert isinstance(batches, Batches)
        # Only what is left after the change belongs in a slot.
        changed = replace(batches, make=lambda *position: change(batches.make(*position)), in_place=False)
        vars(loader).update(dataset=changed, _iterator=None)
        return loader

    def _get_iterator(self) -> _BaseDataLoaderIter:
        if not (self.num_workers and len(self)):
            return super()._get_iterator()
        self.check_worker_number_rationality()
        return _SlotIterator(self)


@dataclass
class _Parcel:
    layout: Batch
    """With a Place for each tensor."""
    size: int
    buffer: Tensor | None = None
    """Of a batch that is larger than its slot. Torch sends it in a file of its own."""


@dataclass(eq=False)
class _Filler(Dataset[_Parcel]):
    """What the workers run."""

    batches: Batches
    memory: np.ndarray
    """[slots, bytes]"""

    def __getitem__(self, task: tuple[Position, int]) -> _Parcel:
        position, slot = task
        packer = Packer(torch.from_numpy(self.memory[slot]))
        with filling(packer if self.batches.in_place else None):
            batch = self.batches[position]
        tensors = batch._parts()[0]
        if packer.has_room(packed_size(tensor for tensor in tensors if not packer.holds(tensor))):
            return _Parcel(batch._map(packer.place), packer.used)
        packer = Packer(torch.empty(packed_size(tensors), dtype=torch.uint8, device="cpu").share_memory_())
        return _Parcel(batch._map(packer.place), packer.used, packer.buffer)


@dataclass
class _Slot:
    number: int
    worker: int
    copies: list[torch.cuda.Event] = field(default_factory=list)
    """It cannot be written to before these."""


class _SlotIterator(_MultiProcessingDataLoaderIter):
    """Each task names a slot. A worker has slots of its own, so that it has few pages to fault in.

    They are enough for its tasks and some spare. A consumer that holds all the spare ones gets copies instead.
    """

    _shutdown = True
    """Until torch has started the workers, there is nothing for it to stop."""

    def __init__(self, loader: DataLoader) -> None:
        batches, workers = loader.dataset, loader.num_workers
        assert isinstance(batches, Batches)
        tasks, spare = -(-len(loader) // workers), -(-min(_BATCHES_HELD, len(loader)) // workers)
        each = min(loader.prefetch_factor or 0, tasks) + spare
        mapping = mmap.mmap(-1, workers * each * batches.slot_size)  # Anonymous, as /dev/shm may be small.
        flat = np.frombuffer(mapping, np.uint8)
        self._memory, self._device = flat.reshape(workers * each, -1), batches.pin_for
        self._free = [deque(_Slot(own * each + place, own) for place in range(each)) for own in range(workers)]
        self._spare = [spare] * workers
        self._sent: deque[_Slot] = deque()
        self._dropped: deque[tuple[_Slot, set[Any]]] = deque()

        loader = copy(loader)
        vars(loader)["dataset"] = _Filler(batches, self._memory)
        loader.multiprocessing_context = _Context()
        super().__init__(loader)
        if self._device:  # Only now, as CUDA may keep locked pages from a process's children.
            _lock(flat, mapping, self._device)

    def _reset(self, loader: DataLoader, first_iter: bool = False) -> None:
        """Torch waits for the workers to finish their old tasks before it gives out a new one."""
        while self._sent:
            self._free[self._sent[0].worker].append(self._sent.popleft())
        super()._reset(loader, first_iter)

    def _next_index(self) -> tuple[Position, int]:
        position = super()._next_index()
        slot = self._free[self._send_idx % self._num_workers].popleft()  # Torch goes round the workers.
        self._sent.append(slot)
        while slot.copies:
            slot.copies.pop().synchronize()
        return position, slot.number

    def _process_data(self, data: Any, worker_idx: int) -> Batch:
        """Torch calls it in the order of the tasks. It gives that worker its next, and raises a worker's error."""
        self._take_back_dropped()
        slot = self._sent.popleft()
        if not isinstance(data, _Parcel):
            self._free[slot.worker].append(slot)
            return super()._process_data(data, worker_idx)

        buffer, pin = self._buffer(data, slot), self._device is not None
        batch = data.layout._map(lambda place: place.within(buffer), lambda part: part.pin_memory() if pin else part)
        return super()._process_data(batch, worker_idx)

    def _buffer(self, parcel: _Parcel, slot: _Slot) -> Tensor:
        array, pin = self._memory[slot.number, : parcel.size], self._device is not None
        buffer = torch.from_numpy(array) if parcel.buffer is None else parcel.buffer
        if parcel.buffer is None and self._spare[slot.worker] and parcel.layout._moves_as_one():
            self._spare[slot.worker] -= 1
            copy_streams[id(slot)] = set()
            weakref.finalize(array, _drop, slot, self._dropped).atexit = False  # Every view of the batch holds it.
            return buffer
        if parcel.buffer is None or pin:
            buffer = torch.empty(parcel.size, dtype=torch.uint8, device="cpu", pin_memory=pin).copy_(buffer)
        self._free[slot.worker].append(slot)
        return buffer

    def _take_back_dropped(self) -> None:
        while self._dropped:
            slot, streams = self._dropped.popleft()
            if self._device:  # If no batch was moved as a whole, its tensors may have been, one by one.
                slot.copies = [each.record_event() for each in streams or [torch.cuda.current_stream(self._device)]]
            self._spare[slot.worker] += 1
            self._free[slot.worker].append(slot)


def _drop(slot: _Slot, dropped: deque[tuple[_Slot, set[Any]]]) -> None:
    """It calls no CUDA, as it may run on any thread, and while a graph is captured."""
    dropped.append((slot, copy_streams.pop(id(slot))))


class _TaskQueue(Queue):
    """The training process writes its few small tasks at once. Python's feeder threads would contend for its GIL."""

    def get(self: Any, block: bool = True, timeout: float | None = None) -> Any:
        """It is also the only reader of the results, so it needs no lock, and no new selector for each."""
        if os.getpid() != self._opid or not self._ready.poll(0):
            return Queue.get(self, block, timeout)
        self._sem.release()
        return self._reader.recv()

    @cached_property
    def _ready(self: Any) -> Any:
        (poll := select.poll()).register(self._reader, select.POLLIN)
        return poll

    def put(self: Any, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        if os.getpid() != self._opid:
            return Queue.put(self, obj, block, timeout)
        self._sem.acquire()  # The reader releases it.
        return self._writer.send(obj)


class _Context(ForkContext):
    def Queue(self, maxsize: int = 0) -> _TaskQueue:
        return _TaskQueue(maxsize, ctx=self)


def _lock(array: np.ndarray, mapping: mmap.mmap, device: torch.device) -> None:
    with torch.cuda.device(device):
        if error := int(torch.cuda.cudart().cudaHostRegister(array.ctypes.data, len(array), _PORTABLE)):
            raise UsageError(
                f"CUDA could not lock {len(array) / 2**30:,.1f} GiB of host memory for the loader (error {error}). "
                "Lower data.workers or data.batch_size, or raise the limit of `ulimit -l`."
            )
    weakref.finalize(array, _unlock, mapping, array.ctypes.data, device, os.getpid()).atexit = False


def _unlock(mapping: mmap.mmap, address: int, device: torch.device, owner: int) -> None:
    """Holds `mapping` until no copy can be reading it."""
    if os.getpid() == owner:
        torch.cuda.synchronize(device)
        torch.cuda.cudart().cudaHostUnregister(address)
