"""A layer's forward product, with what follows it in its epilogue: the bias and the SiLU, or the residual.

A program stays on its multiprocessor, and takes every so many tiles. Two groups of four warps have half of a tile's
rows each. They keep a finished tile in registers, in 16 bits, and store it piece by piece between the next tile's
products. Stored all at once, it would leave the tensor cores waiting.
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from recbench.kernels.devices import multiprocessors
from recbench.kernels.hopper.tiles import Queue, barrier, fetch, indices_in, queue_for, release, take
from recbench.kernels.triton_common import silu_and_slope

_ROWS, _COLUMNS = 64, 256
"""Of one group's half of a tile."""
_ROW_BYTES = 128
"""Of every tile in shared memory."""
_SLOTS, _STAGED = 4, 2
"""The tiles of the inputs, and each group's pieces of the result, that shared memory holds."""
_MOST_OVERLAPPED = gl.constexpr(12)
"""At most this many of a tile's products alternate with the previous tile's stores. Their loop is unrolled."""


def fits(inputs: int, outputs: int) -> bool:
    return inputs % 16 == 0 and outputs % _COLUMNS == 0


def multiply(
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    inverses: tuple[Tensor | None, Tensor | None],
    bias: Tensor | None = None,
    activated: Tensor | None = None,
    residual: Tensor | None = None,
) -> None:
    """out = x·weightᵀ plus the bias or the residual. `activated` gets the SiLU of as many last columns as it has.

    FP8 operands come with the inverses of their scales.
    """
    if tiles := -(-len(x) // (2 * _ROWS)) * (len(weight) // _COLUMNS):
        tensors = _tiles(x, _ROWS), _tiles(weight, _COLUMNS), _tiles(out, _ROWS), _tiles(activated, _ROWS)
        first = 0 if activated is None else len(weight) - activated.shape[1]
        programs = min(tiles, multiprocessors(x.device))
        product[(programs,)](*tensors, residual, bias, *inverses, len(x), *weight.shape, first, _SLOTS, _STAGED)


def _tiles(x: Tensor | None, rows: int) -> TensorDescriptor | None:
    if x is None:
        return None
    layout = gl.NVMMASharedLayout(swizzle_byte_width=_ROW_BYTES, element_bitwidth=8 * x.itemsize, rank=2)
    return TensorDescriptor.from_tensor(x, [rows, _ROW_BYTES // x.itemsize], layout)


class Epilogue(NamedTuple):
    out: Any
    activated: Any
    residual: Any
    bias: Any
    inverse: Any


@gluon.jit(do_not_specialize=["tokens"])
def product(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    activated: tma.tensor_descriptor,
    residual: gl.tensor,
    bias: gl.tensor,
    x_inverse: gl.tensor,
    weight_inverse: gl.tensor,
    tokens: gl.tensor,
    OUTPUTS: gl.constexpr,
    INPUTS: gl.constexpr,
    FIRST: gl.constexpr,
    SLOTS: gl.constexpr,
    STAGED: gl.constexpr,
) -> None:
    upper, lower, weights = queue_for(x, SLOTS, 1), queue_for(x, SLOTS, 1), queue_for(weight, SLOTS, 2)
    inverse = gl.to_tensor(1.0) if x_inverse is None else gl.load(x_inverse) * gl.load(weight_inverse)
    epilogue = Epilogue(out, activated, residual, bias, inverse)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (0, upper, weights, epilogue, tokens, INPUTS, OUTPUTS, FIRST, STAGED)),
            (_multiply, (1, lower, weights, epilogue, tokens, INPUTS, OUTPUTS, FIRST, STAGED)),
            (_load, (x, weight, upper, lower, weights, tokens, INPUTS, OUTPUTS)),
        ],
        [4, 1],
        [240, 24],
    )


@gluon.jit
def _load(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    upper: Queue,
    lower: Queue,
    weights: Queue,
    tokens: gl.tensor,
    INPUTS: gl.constexpr,
    OUTPUTS: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = x.block_shape[0]
    COLUMNS: gl.constexpr = weight.block_shape[0]
    ACROSS: gl.constexpr = OUTPUTS // COLUMNS
    step = 0
    for tile in range(gl.program_id(0), gl.cdiv(tokens, 2 * ROWS) * ACROSS, gl.num_programs(0)):
        row = tile // ACROSS * (2 * ROWS)
        for depth in range(0, INPUTS, x.block_shape[1]):
            fetch(upper, step, x, row, depth)
            fetch(weights, step, weight, tile % ACROSS * COLUMNS, depth)
            fetch(lower, step, x, row + ROWS, depth)
            step += 1


@gluon.jit
def _multiply(
    HALF: gl.constexpr,
    inputs: Queue,
    weights: Queue,
    epilogue: Epilogue,
    tokens: gl.tensor,
    INPUTS: gl.constexpr,
    OUTPUTS: gl.constexpr,
    FIRST: gl.constexpr,
    STAGED: gl.constexpr,
) -> None:
    out = epilogue.out
    ROWS: gl.constexpr = inputs.tiles.shape[1]
    DEPTH: gl.constexpr = inputs.tiles.shape[2]
    COLUMNS: gl.constexpr = weights.tiles.shape[1]
    ACROSS: gl.constexpr = OUTPUTS // COLUMNS
    STEPS: gl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    OVERLAPPED: gl.constexpr = min(_MOST_OVERLAPPED, STEPS * 3 // 4)
    STORES: gl.constexpr = 4 if epilogue.activated is None else 8
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, DEPTH // 4])
    staging = gl.allocate_shared_memory(out.dtype, [STAGED, ROWS, out.block_shape[1]], out.layout)
    result, row, first = gl.zeros([ROWS, COLUMNS], out.dtype, LAYOUT), 0, 0
    step, sent = 0, 0
    for tile in range(gl.program_id(0), gl.cdiv(tokens, 2 * ROWS) * ACROSS, gl.num_programs(0)):
        total = gl.zeros([ROWS, COLUMNS], gl.float32, LAYOUT)
        for store in gl.static_range(STORES):
            for part in gl.static_range(store * OVERLAPPED // STORES, (store + 1) * OVERLAPPED // STORES):
                total = _add_product(total, inputs, weights, step, part)
            if step > 0:
                sent = _store(epilogue, result, store, row, first, staging, sent, FIRST)

        row, first = (tile // ACROSS * 2 + HALF) * ROWS, tile % ACROSS * COLUMNS
        # These loads take the stored tile's registers, and hide behind the remaining products.
        if epilogue.bias is not None:
            added = gl.load(epilogue.bias + first + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT)))[None, :]
        else:
            rows, columns = indices_in(total, 0, 0)
            corner = epilogue.residual + row.to(gl.int64) * OUTPUTS + first
            added = gl.load(corner + rows * OUTPUTS + columns, row + rows < tokens)
        for later in range(OVERLAPPED, STEPS):
            total = _add_product(total, inputs, weights, step, later)
        total = warpgroup_mma_wait(0, deps=[total])
        step += STEPS
        release(inputs, step - 1)
        release(weights, step - 1)
        result = (total * epilogue.inverse + added.to(gl.float32)).to(out.dtype)

    for store in gl.static_range(STORES):
        sent = _store(epilogue, result, store, row, first, staging, sent, FIRST)
    tma.store_wait(0)


@gluon.jit
def _add_product(total: gl.tensor, inputs: Queue, weights: Queue, start: gl.tensor, part: gl.tensor) -> gl.tensor:
    """Starts a tile's next product, and leaves it running."""
    x, weight = take(inputs, start + part), take(weights, start + part).permute((1, 0))
    total = warpgroup_mma_wait(1, deps=[warpgroup_mma(x, weight, total, is_async=True)])
    if part > 0:
        release(inputs, start + part - 1)
        release(weights, start + part - 1)
    return total


@gluon.jit
def _store(
    epilogue: Epilogue,
    result: gl.tensor,
    STORE: gl.constexpr,
    row: gl.tensor,
    first: gl.tensor,
    staging: gl.shared_memory_descriptor,
    sent: gl.tensor,
    FIRST: gl.constexpr,
) -> gl.tensor:
    """A quarter of the result's columns. With `activated`, every second store is the SiLU of the one before."""
    EACH: gl.constexpr = 1 if epilogue.activated is None else 2
    piece, column = _quarters(result)[STORE // EACH], first + STORE // EACH * staging.shape[2]
    if STORE % EACH == 0:
        sent = _send(epilogue.out, row, column, piece, staging, sent)
    elif first >= FIRST:
        silu = silu_and_slope(piece.to(gl.float32), True)[0]
        sent = _send(epilogue.activated, row, column - FIRST, silu.to(piece.dtype), staging, sent)
    return sent


@gluon.jit
def _quarters(tile: gl.tensor) -> tuple[gl.tensor, ...]:
    left, right = _halves(tile)
    return _halves(left) + _halves(right)


@gluon.jit
def _halves(tile: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Of its columns. Each thread keeps its own values."""
    return gl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))


@gluon.jit
def _send(
    target: tma.tensor_descriptor,
    row: gl.tensor,
    column: gl.tensor,
    piece: gl.tensor,
    staging: gl.shared_memory_descriptor,
    sent: gl.tensor,
) -> gl.tensor:
    """Starts to copy a piece to global memory, and counts it."""
    STAGED: gl.constexpr = staging.shape[0]
    tma.store_wait(STAGED - 1)
    barrier()
    staging.index(sent % STAGED).store(piece)
    fence_async_shared()
    barrier()
    tma.async_copy_shared_to_global(target, [row, column], staging.index(sent % STAGED))
    return sent + 1
