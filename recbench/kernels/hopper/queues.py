"""Queues of tiles in shared memory, through which one group of warps feeds others.

Both ends count the tiles that have passed, as `step`. That gives the slot, and the phase of its two barriers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from recbench.kernels.hopper.tiles import barrier


class Queue(NamedTuple):
    tiles: Any
    filled: Any
    freed: Any


@gluon.jit
def new_queue(like: tma.tensor_descriptor, dtype: gl.constexpr, SLOTS: gl.constexpr, READERS: gl.constexpr) -> Queue:
    tiles = gl.allocate_shared_memory(dtype, [SLOTS, like.block_shape[0], like.block_shape[1]], like.layout)
    filled = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(filled.index(slot), count=1)
        mbarrier.init(freed.index(slot), count=READERS)
    return Queue(tiles, filled, freed)


@gluon.jit
def queue_for(source: tma.tensor_descriptor, SLOTS: gl.constexpr, READERS: gl.constexpr) -> Queue:
    return new_queue(source, source.dtype, SLOTS, READERS)


@gluon.jit
def fetch(queue: Queue, step: gl.tensor, source: tma.tensor_descriptor, row: gl.tensor, column: gl.tensor) -> None:
    """Has the copy engine fill the next slot from global memory, once it is free."""
    slot, phase = _slot_and_phase(queue, step)
    mbarrier.wait(queue.freed.index(slot), phase ^ 1)
    mbarrier.expect(queue.filled.index(slot), source.block_type.nbytes)
    tma.async_copy_global_to_shared(source, [row, column], queue.filled.index(slot), queue.tiles.index(slot))


@gluon.jit
def put(queue: Queue, step: gl.tensor, values: gl.tensor) -> None:
    """The same from registers."""
    slot, phase = _slot_and_phase(queue, step)
    mbarrier.wait(queue.freed.index(slot), phase ^ 1)
    queue.tiles.index(slot).store(values)
    barrier()
    mbarrier.arrive(queue.filled.index(slot))


@gluon.jit
def take(queue: Queue, step: gl.tensor) -> gl.shared_memory_descriptor:
    slot, phase = _slot_and_phase(queue, step)
    mbarrier.wait(queue.filled.index(slot), phase)
    return queue.tiles.index(slot)


@gluon.jit
def release(queue: Queue, step: gl.tensor) -> None:
    slot, _ = _slot_and_phase(queue, step)
    barrier()  # One thread arrives for all.
    mbarrier.arrive(queue.freed.index(slot))


@gluon.jit
def pass_over(queue: Queue, step: gl.tensor) -> None:
    """For a tile that only the other reader needs."""
    take(queue, step)
    release(queue, step)


@gluon.jit
def _slot_and_phase(queue: Queue, step: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    SLOTS: gl.constexpr = queue.tiles.shape[0]
    count = gl.to_tensor(step).to(gl.uint32)
    return (count % SLOTS).to(gl.int32), (count // SLOTS & 1).to(gl.int32)
