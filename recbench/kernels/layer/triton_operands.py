"""How Triton kernels write the operands of the layer's products. In FP8, that takes a scale and a transposed copy."""

import triton
import triton.language as tl

from recbench.kernels.layer.launch import TOKEN_MULTIPLE
from recbench.kernels.triton_common import silu_and_slope

_TOKEN_MULTIPLE = tl.constexpr(TOKEN_MULTIPLE)


@triton.jit(do_not_specialize=["tokens"])
def convert(
    x_ptr: tl.tensor,
    before_silu_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    out_ptr: tl.tensor,
    transposed_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    peak_ptr: tl.tensor,
    tokens: tl.tensor,
    X_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    BF16: tl.constexpr,
    APPROXIMATE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Makes an operand of x, or of x ⊙ SiLU'(before_silu), and sums that over tokens. It skips whatever is None.

    The rows of `before_silu` and `out` are STRIDE apart. A program has some columns of every so many tiles.
    """
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sums, peak = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    padded = tl.cdiv(tokens, _TOKEN_MULTIPLE) * _TOKEN_MULTIPLE
    for tile in tl.range(tl.program_id(1), padded // ROWS, tl.num_programs(1), num_stages=STAGES):
        rows = (tile * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside = (rows < tokens) & (columns < WIDTH)
        source, at = x_ptr + rows * X_STRIDE + columns, rows * STRIDE + columns
        x = _read(source, before_silu_ptr, at, inside, APPROXIMATE)
        if sums_ptr is not None:
            sums += x.to(tl.float32)
        if factor_ptr is not None:
            x = _rounded(x, BF16)
            peak = tl.maximum(peak, tl.abs(x))
            x = _to_fp8(x, factor_ptr, out_ptr.dtype.element_ty)
        if out_ptr is not None:
            tl.store(out_ptr + at, x, inside)
        if transposed_ptr is not None:
            if factor_ptr is not None:
                # Again, from the cache. If both stores share a cast, ptxas 12.8 uses its result before it is made.
                x = _rounded(_read(source, before_silu_ptr, at, inside, APPROXIMATE), BF16)
                x = _to_fp8(x, factor_ptr, out_ptr.dtype.element_ty)
            tl.store(transposed_ptr + columns.to(tl.int64) * padded + rows, x, columns < WIDTH)
    if sums_ptr is not None:
        tl.store(sums_ptr + tl.program_id(1) * WIDTH + columns, tl.sum(sums, 0, keep_dims=True), columns < WIDTH)
    note_peak(peak_ptr, peak)


@triton.jit
def store_operand(
    pointers: tl.tensor,
    values: tl.tensor,
    inside: tl.tensor,
    factor_ptr: tl.tensor,
    peak: tl.tensor,
    BF16: tl.constexpr,
) -> tl.tensor:
    """In FP8 if there is a factor. It returns the largest magnitudes so far, for `note_peak`."""
    if factor_ptr is not None:
        values = _rounded(values, BF16)
        peak = tl.maximum(peak, tl.max(tl.where(inside, tl.abs(values), 0.0), 2))
        values = _to_fp8(values, factor_ptr, pointers.dtype.element_ty)
    tl.store(pointers, values, inside)
    return peak


@triton.jit
def note_peak(peak_ptr: tl.tensor, peak: tl.tensor) -> None:
    if peak_ptr is not None:
        tl.atomic_max(peak_ptr, tl.max(peak), sem="relaxed")  # A maximum is the same in any order.


@triton.jit
def _read(
    source: tl.tensor, before_silu_ptr: tl.tensor, at: tl.tensor, inside: tl.tensor, APPROXIMATE: tl.constexpr
) -> tl.tensor:
    x = tl.load(source, inside, other=0.0)
    if before_silu_ptr is not None:
        before = tl.load(before_silu_ptr + at, inside, other=0.0).to(tl.float32)
        x = x.to(tl.float32) * silu_and_slope(before, APPROXIMATE)[1]
    return x


@triton.jit
def _rounded(values: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    """Every cast goes by way of 16 bits, so that an operand is the same whichever kernel makes it."""
    return values.to(tl.bfloat16 if BF16 else tl.float16).to(tl.float32)


@triton.jit
def _to_fp8(values: tl.tensor, factor_ptr: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The conversion saturates."""
    return (values * tl.load(factor_ptr)).to(DTYPE)
