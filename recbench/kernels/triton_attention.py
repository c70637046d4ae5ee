"""The portable Triton kernel of HSTU attention, and its four passes over a batch or a block of ring attention.

A program owns a tile of rows of A (and B), and streams the rows of X and Y past it. With S = α·A·Xᵀ:

    pass   A  B   X  Y    result
    out    Q      K  V    (mask ⊙ SiLU(S)) · Y
    dV     K      Q  dO   the same
    dQ     Q  dO  K  V    (mask ⊙ SiLU'(S) ⊙ B·Yᵀ) · X
    dK     K  V   Q  dO   the same

With no softmax to carry, each pass keeps one accumulator. So it fits in registers at head dim 256,
needs no atomics, and is deterministic.

For a block of ring attention, each side holds one of STRIPES stripes of the batch: see `blocks.py`. Masks and bounds
go by a token's place in its whole sequence, and loads by its row in the stripe.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from recbench.kernels.devices import is_hopper, multiprocessors, shared_memory
from recbench.kernels.jagged import Block, JaggedMask, PaddedMask, aligned, pad_heads
from recbench.kernels.schedule import BlockSizes, key_tiles
from recbench.kernels.triton_common import is_seen, sees, tanh


class Tiling(NamedTuple):
    owned: int
    """Rows of the result that one program computes."""
    streamed: int
    """Rows of the other side that it reads at a time."""
    warps: int
    stages: int


class Tiles(NamedTuple):
    """How one kind of GPU runs the kernel."""

    by_head_dim: dict[int, tuple[Tiling, Tiling]]
    """For the value passes (out, dV), and for the score passes (dQ, dK)."""
    descriptors: bool = False
    """Whether to load through them, and not through pointers. That pays only if the tensor cores read shared memory
    themselves. Anywhere else, Triton holds a descriptor's whole tile in registers, and spills them by the kilobyte."""


# The fastest of a sweep on an H100, with 32 sequences of 4,096 tokens.
HOPPER_TILINGS = {
    16: (Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)),
    32: (Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)),
    64: (Tiling(128, 64, 4, 3), Tiling(64, 64, 4, 3)),
    128: (Tiling(128, 64, 4, 2), Tiling(128, 64, 8, 3)),
    256: (Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 3)),
}
_IN_99_KIB = {
    16: (Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)),
    32: (Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)),
    64: (Tiling(128, 64, 4, 3), Tiling(64, 64, 4, 3)),
    128: (Tiling(128, 32, 4, 3), Tiling(128, 32, 8, 2)),
    256: (Tiling(64, 32, 4, 2), Tiling(32, 32, 4, 3)),
}
_FLOAT32 = {
    16: (Tiling(32, 32, 4, 2), Tiling(32, 32, 4, 2)),
    32: (Tiling(32, 32, 4, 2), Tiling(32, 32, 4, 2)),
    64: (Tiling(32, 32, 4, 2), Tiling(32, 32, 4, 2)),
    128: (Tiling(32, 16, 4, 2), Tiling(32, 16, 4, 2)),
    256: (Tiling(32, 16, 8, 2), Tiling(32, 16, 8, 2)),
}
TILES = {
    "Hopper": Tiles(HOPPER_TILINGS, descriptors=True),
    "B200": Tiles(HOPPER_TILINGS | {256: (Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 2))}, descriptors=True),
    "A100": Tiles(_IN_99_KIB | {256: (Tiling(128, 64, 8, 2), Tiling(64, 32, 4, 3))}),
    "99 KiB": Tiles(_IN_99_KIB),
    "float32": Tiles(_FLOAT32),
}


def choose_tiles(device: torch.device, dtype: torch.dtype) -> Tiles:
    if dtype.itemsize == 4:  # Without tensor cores, the registers run out before any GPU's shared memory does.
        return TILES["float32"]
    kib = shared_memory(device) // 1024
    if kib >= 227:
        return TILES["Hopper" if is_hopper(device) else "B200"]
    return TILES["A100" if kib >= 163 else "99 KiB"]


def choose_tiling(device: torch.device, dtype: torch.dtype, head_dim: int, score_pass: bool) -> Tiling:
    return choose_tiles(device, dtype).by_head_dim[head_dim][score_pass]


def output(q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, alpha: float, scale: float) -> Tensor:
    return run_pass((q, None), (k, v), mask, alpha, scale, owns_keys=False)


def gradients(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, mask: JaggedMask, alpha: float, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    dq = run_pass((q, d_out), (k, v), mask, alpha, alpha * scale, owns_keys=False)
    dk = run_pass((k, v), (q, d_out), mask, alpha, alpha * scale, owns_keys=True)
    dv = run_pass((k, None), (q, d_out), mask, alpha, scale, owns_keys=True)
    return dq, dk, dv


def add_block_output(block: Block, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
    q, k, v = (aligned(pad_heads(x)) for x in (q, k, v))
    _add_pass(out, (q, None), (k, v), block, owns_keys=False)


def add_block_gradients(block: Block, q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, totals: Sequence[Tensor]) -> None:
    q, k, v, d_out = (aligned(pad_heads(x)) for x in (q, k, v, d_out))
    dq, dk, dv = totals
    _add_pass(dq, (q, d_out), (k, v), block, owns_keys=False)
    _add_pass(dk, (k, v), (q, d_out), block, owns_keys=True)
    _add_pass(dv, (k, None), (q, d_out), block, owns_keys=True)


def _add_pass(
    total: Tensor, owned: tuple[Tensor, Tensor | None], streamed: tuple[Tensor, Tensor], block: Block, owns_keys: bool
) -> None:
    head_dim, padded = total.shape[-1], pad_heads(total)
    alpha = head_dim**-0.5
    scale = block.scale if owned[1] is None else alpha * block.scale
    sides = (block.key_stripe, block.query_stripe) if owns_keys else (block.query_stripe, block.key_stripe)
    run_pass(owned, streamed, block.mask, alpha, scale, owns_keys, (block.stripes, *sides), padded)
    if padded is not total:
        total.copy_(padded[..., :head_dim])


def run_pass(
    owned: tuple[Tensor, Tensor | None],
    streamed: tuple[Tensor, Tensor],
    mask: JaggedMask,
    alpha: float,
    scale: float,
    owns_keys: bool,
    stripes: tuple[int, int, int] = (1, 0, 0),
    add_to: Tensor | None = None,
) -> Tensor:
    """One launch of `attention_pass`. A second owned tensor makes it a score pass.

    `stripes` is their number, the owned one and the streamed one.
    """
    a, b = owned
    out = new_result(a, mask) if add_to is None else add_to
    tokens, heads, head_dim = a.shape
    if not tokens:
        return out
    tiling = choose_tiling(a.device, a.dtype, head_dim, b is not None)
    span = tiling.owned * stripes[0]
    tiles = key_tiles(mask, heads, BlockSizes(span, span))
    context, window, group = mask.rules
    attention_pass[(len(tiles),)](
        tile_source(a, tiling.owned),
        None if b is None else tile_source(b, tiling.owned),
        tile_source(streamed[0], tiling.streamed),
        tile_source(streamed[1], tiling.streamed),
        out,
        tiles,
        mask.targets.contiguous(),
        alpha,
        scale,
        *stripes[1:],
        STRIPES=stripes[0],
        ADD=add_to is not None,
        HEADS=heads,
        HEAD_DIM=head_dim,
        CONTEXT=context,
        WINDOW=window,
        GROUP=group,
        OWNS_KEYS=owns_keys,
        OWNED=tiling.owned,
        STREAMED=tiling.streamed,
        APPROXIMATE=a.is_cuda and a.dtype.itemsize == 2,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out


def new_result(like: Tensor, mask: JaggedMask) -> Tensor:
    return with_padding_cleared(like.new_empty(like.shape), mask)


def with_padding_cleared(out: Tensor, mask: JaggedMask) -> Tensor:
    """The kernels store only the sequences' rows, and no padding after them. The rows may be any distance apart."""
    if isinstance(mask, PaddedMask) and len(out):
        programs, shape = 4 * multiprocessors(out.device), {"WIDTH": out.shape[1:].numel(), "STRIDE": out.stride(0)}
        clear_padding[(programs,)](out, mask.offsets[-1:], len(out), **shape, BLOCK=4096)
    return out


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["end"])
def clear_padding(
    out: tl.tensor, end: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    first = tl.load(end).to(tl.int64)
    padding, size = out + first * STRIDE, (tokens - first) * WIDTH
    for block in range(tl.program_id(0), tl.cdiv(size, BLOCK).to(tl.int32), tl.num_programs(0)):
        at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        tl.store(padding + at // WIDTH * STRIDE + at % WIDTH, 0.0, mask=at < size)


def tile_source(x: Tensor, rows: int) -> TensorDescriptor | tuple[Tensor, int]:
    """What `load_tile` reads."""
    tokens, heads, head_dim = x.shape
    if choose_tiles(x.device, x.dtype).descriptors:
        return TensorDescriptor(x, [tokens, heads * head_dim], [x.stride(0), 1], [rows, head_dim])
    return x, x.stride(0)


@triton.jit
def load_tile(
    source: tl.tensor_descriptor | tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    needed: tl.tensor,
    ROWS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Rows that are not `needed` may lie beyond the tensor, and come as zeros or as they are. None means all."""
    if isinstance(source, tl.tensor_descriptor):
        tile = source.load([row, column])
    else:
        base, stride = source
        corner = base + row.to(tl.int64) * stride + column
        pointers = corner + (tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, HEAD_DIM)[None, :])
        tile = tl.load(pointers) if needed is None else tl.load(pointers, mask=needed[:, None], other=0.0)
    return tile


@triton.jit(do_not_specialize=["owned_stripe", "streamed_stripe"])
def attention_pass(
    a_source: tl.tensor_descriptor | tl.tuple,
    b_source: tl.tensor_descriptor | tl.tuple,
    x_source: tl.tensor_descriptor | tl.tuple,
    y_source: tl.tensor_descriptor | tl.tuple,
    out: tl.tensor,
    schedule: tl.tensor,
    targets: tl.tensor,
    alpha: tl.tensor,
    scale: tl.tensor,
    owned_stripe: tl.tensor,
    streamed_stripe: tl.tensor,
    STRIPES: tl.constexpr,
    ADD: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    CONTEXT: tl.constexpr,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    OWNS_KEYS: tl.constexpr,
    OWNED: tl.constexpr,
    STREAMED: tl.constexpr,
    APPROXIMATE: tl.constexpr,
) -> None:
    place = schedule + tl.program_id(0) * 9  # A row of `key_tiles`.
    start, length, sequence = tl.load(place), tl.load(place + 1), tl.load(place + 2)
    column, tile = tl.load(place + 3) * HEAD_DIM, tl.load(place + 4) // (OWNED * STRIPES)
    if not OWNS_KEYS:  # The last queries have as much work as the first keys.
        tile = tl.cdiv(length, OWNED * STRIPES) - 1 - tile
    owned_row, owned_place = _first_in_stripe(start, owned_stripe, STRIPES)
    streamed_row, streamed_place = _first_in_stripe(start, streamed_stripe, STRIPES)
    owned_row += tile * OWNED
    first = owned_place + tile * OWNED * STRIPES
    if (first >= length) | (length == 0):
        return
    history_end = length - tl.load(targets + sequence).to(tl.int32)

    # Tiles may run into the next sequence. Such rows are masked when streamed, and not stored when owned.
    owned = first + tl.arange(0, OWNED) * STRIPES
    a = load_tile(a_source, owned_row, column, owned < length, OWNED, HEAD_DIM)
    b = None
    if b_source is not None:
        b = load_tile(b_source, owned_row, column, owned < length, OWNED, HEAD_DIM)
    total = tl.zeros((OWNED, HEAD_DIM), tl.float32)

    SPAN: tl.constexpr = (OWNED - 1) * STRIPES + 1
    if OWNS_KEYS:
        lead, low, high, clear_low, clear_high = _queries_of(first, length, history_end, CONTEXT, WINDOW, SPAN)
    else:
        lead, low, high, clear_low, clear_high = _keys_of(first, length, history_end, CONTEXT, WINDOW, SPAN)
    low = tl.cdiv(low - streamed_place, STRIPES) // STREAMED
    high = tl.cdiv(tl.cdiv(high - streamed_place, STRIPES), STREAMED)
    lead = tl.minimum(tl.cdiv(tl.cdiv(lead - streamed_place, STRIPES), STREAMED), low)
    clear_low = tl.minimum(tl.maximum(tl.cdiv(tl.cdiv(clear_low - streamed_place, STRIPES), STREAMED), low), high)
    clear_high = tl.maximum(tl.cdiv(clear_high - streamed_place, STRIPES) // STREAMED, clear_low)

    for block in range(clear_low, clear_high):
        row = streamed_row + block * STREAMED
        x = load_tile(x_source, row, column, None, STREAMED, HEAD_DIM)
        y = load_tile(y_source, row, column, None, STREAMED, HEAD_DIM)
        total = _accumulate(total, a, b, x, y, None, alpha, APPROXIMATE)

    # The blocks that need the mask: [0, lead), [low, clear_low) and [clear_high, high).
    for count in range(lead + clear_low - low + high - clear_high):
        edge = tl.where(count < lead, count, count - lead + low)
        edge = tl.where(edge < clear_low, edge, edge - clear_low + clear_high) * STREAMED
        streamed = streamed_place + (edge + tl.arange(0, STREAMED)) * STRIPES
        x = load_tile(x_source, streamed_row + edge, column, streamed < length, STREAMED, HEAD_DIM)
        y = load_tile(y_source, streamed_row + edge, column, streamed < length, STREAMED, HEAD_DIM)
        if OWNS_KEYS:
            seen = is_seen(owned[:, None], streamed[None, :], length, history_end, CONTEXT, WINDOW, GROUP)
        else:
            seen = sees(owned[:, None], streamed[None, :], history_end, CONTEXT, WINDOW, GROUP)
        total = _accumulate(total, a, b, x, y, seen, alpha, APPROXIMATE)

    rows = (owned_row + tl.arange(0, OWNED)).to(tl.int64) * (HEADS * HEAD_DIM)
    pointers = out + rows[:, None] + column + tl.arange(0, HEAD_DIM)[None, :]
    total *= scale
    if ADD:
        total += tl.load(pointers, mask=owned[:, None] < length)
    tl.store(pointers, total.to(out.dtype.element_ty), mask=owned[:, None] < length)


@triton.jit
def _first_in_stripe(start: tl.tensor, stripe: tl.tensor, STRIPES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The row and the place of a sequence's first token in the stripe."""
    row, place = start, start * 0
    if STRIPES > 1:
        row = tl.cdiv(start - stripe, STRIPES)
        place = row * STRIPES + stripe - start
    return row, place


@triton.jit
def _keys_of(
    first: tl.tensor,
    length: tl.tensor,
    history_end: tl.tensor,
    CONTEXT: tl.constexpr,
    WINDOW: tl.constexpr,
    SPAN: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Some query of the tile sees the keys in [low, high), and all see those in [clear_low, clear_high)."""
    zero = first * 0
    low, clear_low = zero, zero
    if WINDOW is not None:
        low = tl.where(first - WINDOW < CONTEXT, 0, first - WINDOW)
        clear_low = tl.maximum(first + SPAN - 1 - WINDOW, 0)
    high = tl.minimum(first + SPAN, length)
    high = tl.where(first < CONTEXT, tl.maximum(high, history_end), high)
    return zero, low, high, clear_low, tl.minimum(first, history_end)


@triton.jit
def _queries_of(
    first: tl.tensor,
    length: tl.tensor,
    history_end: tl.tensor,
    CONTEXT: tl.constexpr,
    WINDOW: tl.constexpr,
    SPAN: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The same for a tile of keys, which the contextual queries in [0, lead) see as well."""
    high, clear_high = length, length
    if WINDOW is not None:
        high = tl.minimum(tl.maximum(first + SPAN, CONTEXT) + WINDOW, length)
        clear_high = tl.minimum(first + WINDOW + 1, length)
    clear_high = tl.where(first + SPAN <= history_end, clear_high, 0)
    return tl.where(first < history_end, CONTEXT, 0), first, high, first + SPAN, clear_high


@triton.jit
def _accumulate(
    total: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    seen: tl.tensor,
    alpha: tl.tensor,
    APPROXIMATE: tl.constexpr,
) -> tl.tensor:
    # With h = s/2 and t = tanh(h): SiLU(s) = h + h·t, and SiLU'(s) = (1 + t)(1 + h − h·t)/2.
    h = tl.dot(a, x.T, input_precision="ieee") * (0.5 * alpha)
    if b is None:
        weights = h + h * tanh(h, APPROXIMATE)
        values = y
    else:
        d_weights = tl.dot(b, y.T, input_precision="ieee")
        t = tanh(h, APPROXIMATE)
        weights = d_weights * (0.5 + 0.5 * t) * (1.0 + h - h * t)
        values = x
    if seen is not None:
        weights = tl.where(seen, weights, 0.0)
    return tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")
