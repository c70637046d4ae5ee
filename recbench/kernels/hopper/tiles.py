"""What the three kernels do to a tile: find it, queue it in shared memory, lay it out in registers, and store it.

For a block of ring attention, the queries and the keys are each one stripe of the batch: see `blocks.py`. Then the
schedule's blocks are as many times longer as there are stripes, so that a stripe has a tile's rows of each. The kernels
count in a stripe's rows, and only the mask needs a token's place in its whole sequence. A whole batch is one stripe.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from recbench.kernels.triton_common import silu_and_slope

# Gluon has renamed it.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier


class Stripe(NamedTuple):
    number: Any
    stripes: Any


class Place(NamedTuple):
    """How every row of a schedule starts, in the rows of a stripe."""

    start: Any
    length: Any
    sequence: Any
    head: Any
    first: Any
    """The tile's first row, from its sequence's start."""


class Rules(NamedTuple):
    """Those of `JaggedMask`, and the two sides' stripes. Only the number of stripes is compiled in."""

    targets: Any
    context: Any
    window: Any
    group: Any
    queries: Stripe
    keys: Stripe


class Bounds(NamedTuple):
    """Places in a whole sequence."""

    first_query: Any
    first_key: Any
    """Its first tokens in the two stripes."""
    history_end: Any
    length: Any


@gluon.jit
def read_place(row: gl.tensor, stripe: Stripe) -> Place:
    n, skipped = stripe.stripes, _first_in(stripe, row)
    start, length = (gl.load(row) + skipped) // n, (gl.load(row + 1) - skipped + n - 1) // n
    return Place(start, length, gl.load(row + 2), gl.load(row + 3), gl.load(row + 4) // n)


@gluon.jit
def read_bounds(row: gl.tensor, rules: Rules) -> Bounds:
    length, targets = gl.load(row + 1), gl.load(rules.targets + gl.load(row + 2)).to(gl.int32)
    return Bounds(_first_in(rules.queries, row), _first_in(rules.keys, row), length - targets, length)


@gluon.jit
def _first_in(stripe: Stripe, row: gl.tensor) -> gl.tensor:
    n = stripe.stripes
    return (stripe.number + n - gl.load(row) % n) % n


class Queue(NamedTuple):
    """Slots in shared memory, through which the copy engine feeds the warps that multiply.

    Both ends count the tiles that have passed, as `step`. That gives the slot, and the phase of its two barriers.
    """

    tiles: Any
    filled: Any
    freed: Any


@gluon.jit
def queue_for(source: tma.tensor_descriptor, SLOTS: gl.constexpr, READERS: gl.constexpr) -> Queue:
    shape: gl.constexpr = [SLOTS, source.block_shape[0], source.block_shape[1]]
    tiles = gl.allocate_shared_memory(source.dtype, shape, source.layout)
    filled = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(filled.index(slot), count=1)
        mbarrier.init(freed.index(slot), count=READERS)
    return Queue(tiles, filled, freed)


@gluon.jit
def fetch(queue: Queue, step: gl.tensor, source: tma.tensor_descriptor, row: gl.tensor, column: gl.tensor) -> None:
    """Has the copy engine fill the next slot from global memory, once it is free."""
    slot, phase = _slot_and_phase(queue, step)
    mbarrier.wait(queue.freed.index(slot), phase ^ 1)
    mbarrier.expect(queue.filled.index(slot), source.block_type.nbytes)
    tma.async_copy_global_to_shared(source, [row, column], queue.filled.index(slot), queue.tiles.index(slot))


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
def _store_layout(columns: int, summed: bool) -> gl.BlockedLayout:
    """A column that is to be summed stays within one warp."""
    warps = 4 if summed else 1
    threads = columns // (8 * warps)
    return gl.BlockedLayout([1, 8], [32 // threads, threads], [4 // warps, warps], [1, 0])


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
    QUERIES: gl.constexpr,
    KEYS: gl.constexpr,
    bounds: Bounds,
    rules: Rules,
) -> gl.tensor:
    n = rules.keys.stripes
    i, j = bounds.first_query + first_query * n, bounds.first_key + first_key * n
    needed = j + (KEYS - 1) * n >= gl.minimum(i + 1, bounds.history_end)
    return needed | (i + (QUERIES - 1) * n - j > rules.window)


@gluon.jit
def indices_in(tile: gl.tensor, first_row: gl.tensor, first_column: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    rows = first_row + gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))
    columns = first_column + gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))
    return rows[:, None], columns[None, :]


@gluon.jit
def whole_places(i: gl.tensor, j: gl.tensor, bounds: Bounds, rules: Rules) -> tuple[gl.tensor, gl.tensor]:
    """Of rows of the queries and of the keys."""
    return bounds.first_query + i * rules.queries.stripes, bounds.first_key + j * rules.keys.stripes


class Result(NamedTuple):
    rows: Any
    """They are overwritten if they have 16 bits. In float32 they are ring attention's totals, and are added to."""
    stride: Any
    sums: Any
    """None, or a row for each tile's column sums. That of a tile is its first token // its rows + its sequence."""
    sums_stride: Any
    factor: Any
    peak: Any
    """None, or for FP8 rows: what they are multiplied by, and the largest magnitude before that."""


@gluon.jit
def through_silu(gradient: gl.tensor, before_silu: gl.shared_memory_descriptor) -> gl.tensor:
    _, slope = silu_and_slope(before_silu.load(gradient.type.layout).to(gl.float32), True)
    return gradient * slope


@gluon.jit
def store_rows(
    result: Result, total: gl.tensor, staging: gl.shared_memory_descriptor, place: Place, first: gl.tensor
) -> None:
    """Through shared memory, for 16-byte stores. The copy engine could not stop at the sequence's end."""
    ROWS: gl.constexpr = total.shape[0]
    HEAD_DIM: gl.constexpr = total.shape[1]
    corner = result.rows + (place.start + first).to(gl.int64) * result.stride + place.head * HEAD_DIM
    if corner.dtype.element_ty == gl.float32:
        rows, columns = indices_in(total, 0, 0)
        # Atomic only to spare the wait for a load. No two programs add to one element, so results repeat exactly.
        gl.atomic_add(corner + rows * result.stride + columns, total, first + rows < place.length, sem="relaxed")
    else:
        barrier()
        staging.store(total.to(staging.dtype))
        barrier()
        values = staging.load(_store_layout(HEAD_DIM, result.sums is not None))
        rows, columns = indices_in(values, 0, 0)
        rounded = values
        if result.factor is not None:
            rounded = (values.to(gl.float32) * gl.load(result.factor)).to(corner.dtype.element_ty)  # It saturates.
        gl.store(corner + rows * result.stride + columns, rounded, mask=first + rows < place.length)
        # The mask has left gradients of exactly 0 in the rows beyond the sequence.
        if result.sums is not None:
            tile = ((place.start + first) // ROWS + place.sequence).to(gl.int64)
            sums = result.sums + tile * result.sums_stride + place.head * HEAD_DIM
            gl.store(sums + columns, gl.sum(values.to(gl.float32), 0, keep_dims=True), mask=first < place.length)
        if result.peak is not None:
            peak = gl.max(gl.max(gl.abs(values.to(gl.float32)), 0), 0)
            gl.atomic_max(result.peak, peak, mask=first < place.length, sem="relaxed")
