"""What the three kernels do to a tile: find it, queue it in shared memory, lay it out in registers, and store it."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

# Gluon has renamed it.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier


class Place(NamedTuple):
    """How every row of a schedule starts."""

    start: Any
    length: Any
    sequence: Any
    head: Any
    first: Any
    """The place of the tile's first token in its sequence."""


class Rules(NamedTuple):
    """Those of `JaggedMask`. They are not compiled in, so one kernel serves all masks."""

    targets: Any
    context: Any
    window: Any
    group: Any


@gluon.jit
def read_place(row: gl.tensor) -> Place:
    return Place(gl.load(row), gl.load(row + 1), gl.load(row + 2), gl.load(row + 3), gl.load(row + 4))


@gluon.jit
def end_of_history(place: Place, rules: Rules) -> gl.tensor:
    return place.length - gl.load(rules.targets + place.sequence).to(gl.int32)


class Queue(NamedTuple):
    """Slots in shared memory, through which one group of warps feeds others.

    Both ends count the tiles that have passed, as `step`. That gives the slot, and the phase of its two barriers.
    """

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


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.constexpr_function
def operand_layout(columns: int) -> gl.DotOperandLayout:
    """Of the left operand of a product with so many columns."""
    return gl.DotOperandLayout(operand_index=0, parent=product_layout(columns), k_width=2)


@gluon.constexpr_function
def _row_layout(columns: int) -> gl.BlockedLayout:
    threads = columns // 8
    return gl.BlockedLayout([1, 8], [32 // threads, threads], [4, 1], [1, 0])


@gluon.jit
def zero_product(ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, product_layout(COLUMNS))


@gluon.jit
def as_operand(weights: gl.tensor, dtype: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(weights.to(dtype), operand_layout(COLUMNS), assert_trivial=True)


@gluon.jit
def needs_mask(
    first_query: gl.tensor,
    first_key: gl.tensor,
    history_end: gl.tensor,
    QUERIES: gl.constexpr,
    KEYS: gl.constexpr,
    rules: Rules,
) -> gl.tensor:
    needed = first_key + KEYS > gl.minimum(first_query + 1, history_end)
    return needed | (first_query + QUERIES - 1 - first_key > rules.window)


@gluon.jit
def places_in(tile: gl.tensor, first_row: gl.tensor, first_column: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    rows = first_row + gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))
    columns = first_column + gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))
    return rows[:, None], columns[None, :]


@gluon.jit
def store_rows(
    out: gl.tensor,
    total: gl.tensor,
    staging: gl.shared_memory_descriptor,
    place: Place,
    first: gl.tensor,
    HEADS: gl.constexpr,
) -> None:
    """Through shared memory, for 16-byte stores. The copy engine could not stop at the sequence's end."""
    HEAD_DIM: gl.constexpr = total.shape[1]
    barrier()
    staging.store(total.to(staging.dtype))
    barrier()
    values = staging.load(_row_layout(HEAD_DIM))
    rows, columns = places_in(values, 0, 0)
    corner = out + ((place.start + first).to(gl.int64) * HEADS + place.head) * HEAD_DIM
    gl.store(corner + rows * (HEADS * HEAD_DIM) + columns, values, mask=first + rows < place.length)
