"""The kernels around the product with W1: the input's norm, and the SiLU of V, Q and K."""

import triton
import triton.language as tl

from recbench.kernels.layer.triton_rows import (
    load,
    load_pair,
    row_means,
    row_statistics,
    store_pair,
    store_sums,
    tile_columns,
    tile_rows,
)
from recbench.kernels.triton_activation import silu_and_slope


@triton.jit(do_not_specialize=["tokens"])
def norm_forward(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    copy_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    tokens: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """It also copies x, for the product with W2 to add to. A copy by itself would have to read x again."""
    columns = tile_columns(BLOCK)
    weight, bias = load(weight_ptr + columns, columns < WIDTH), load(bias_ptr + columns, columns < WIDTH)
    for tile in tl.range(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = tile_rows(tile, ROWS)
        at, inside = rows * WIDTH + columns, (rows < tokens) & (columns < WIDTH)
        x = load(x_ptr + at, inside)
        tl.store(copy_ptr + at, x, inside)
        mean, inverse_deviation = row_statistics(x, inside, EPS, WIDTH)
        tl.store(normed_ptr + at, tl.fma((x - mean) * inverse_deviation, weight, bias), inside)
        store_pair(statistics_ptr, rows, tokens, mean, inverse_deviation)


@triton.jit(do_not_specialize=["tokens"])
def norm_backward(
    d_normed_ptr: tl.tensor,
    d_residual_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`sums` gets the weight's and the bias's gradients. `normed`, unless None, gets the forward result again."""
    columns = tile_columns(BLOCK)
    weight, bias = load(weight_ptr + columns, columns < WIDTH), load(bias_ptr + columns, columns < WIDTH)
    d_weight = tl.zeros((ROWS, BLOCK // 8, 8), tl.float32)
    d_bias = tl.zeros((ROWS, BLOCK // 8, 8), tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = tile_rows(tile, ROWS)
        at, inside = rows * WIDTH + columns, (rows < tokens) & (columns < WIDTH)
        x, d_normed = load(x_ptr + at, inside), load(d_normed_ptr + at, inside)
        d_residual = load(d_residual_ptr + at, inside)
        mean, inverse_deviation = load_pair(statistics_ptr, rows, tokens)
        standard = (x - mean) * inverse_deviation
        if normed_ptr is not None:
            tl.store(normed_ptr + at, tl.fma(standard, weight, bias), inside)
        d_weight = tl.fma(d_normed, standard, d_weight)
        d_bias += d_normed
        d_standard = d_normed * weight
        shift, stretch = row_means(d_standard, d_standard * standard, WIDTH)
        tl.store(dx_ptr + at, (d_standard - shift - standard * stretch) * inverse_deviation + d_residual, inside)
    store_sums(sums_ptr, 0, d_weight, 2, WIDTH, BLOCK)
    store_sums(sums_ptr, 1, d_bias, 2, WIDTH, BLOCK)


@triton.jit(do_not_specialize=["tokens"])
def silu_forward(
    uvqk_ptr: tl.tensor,
    activated_ptr: tl.tensor,
    tokens: tl.tensor,
    APPROXIMATE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """From the last three parts of [tokens, 4, WIDTH] to [3, tokens, WIDTH]."""
    columns = tile_columns(BLOCK)
    part = tokens.to(tl.int64) * WIDTH
    for tile in tl.range(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = tile_rows(tile, ROWS)
        inside = (rows < tokens) & (columns < WIDTH)
        source, target = uvqk_ptr + rows * (4 * WIDTH) + columns, activated_ptr + rows * WIDTH + columns
        v, q, k = load(source + WIDTH, inside), load(source + 2 * WIDTH, inside), load(source + 3 * WIDTH, inside)
        tl.store(target, silu_and_slope(v, APPROXIMATE)[0], inside)
        tl.store(target + part, silu_and_slope(q, APPROXIMATE)[0], inside)
        tl.store(target + 2 * part, silu_and_slope(k, APPROXIMATE)[0], inside)


@triton.jit(do_not_specialize=["tokens"])
def silu_backward(
    uvqk_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    dq_ptr: tl.tensor,
    dk_ptr: tl.tensor,
    d_uvqk_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    tokens: tl.tensor,
    DV_STRIDE: tl.constexpr,
    DQ_STRIDE: tl.constexpr,
    DK_STRIDE: tl.constexpr,
    APPROXIMATE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Fills the last three parts of `d_uvqk`, and of `sums`, which add up to the gradient of b1."""
    columns = tile_columns(BLOCK)
    v_sum = tl.zeros((ROWS, BLOCK // 8, 8), tl.float32)
    q_sum = tl.zeros((ROWS, BLOCK // 8, 8), tl.float32)
    k_sum = tl.zeros((ROWS, BLOCK // 8, 8), tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = tile_rows(tile, ROWS)
        at, inside = rows * (4 * WIDTH) + columns, (rows < tokens) & (columns < WIDTH)
        dv = _before_silu(uvqk_ptr + at + WIDTH, dv_ptr + rows * DV_STRIDE + columns, inside, APPROXIMATE)
        dq = _before_silu(uvqk_ptr + at + 2 * WIDTH, dq_ptr + rows * DQ_STRIDE + columns, inside, APPROXIMATE)
        dk = _before_silu(uvqk_ptr + at + 3 * WIDTH, dk_ptr + rows * DK_STRIDE + columns, inside, APPROXIMATE)
        tl.store(d_uvqk_ptr + at + WIDTH, dv, inside)
        tl.store(d_uvqk_ptr + at + 2 * WIDTH, dq, inside)
        tl.store(d_uvqk_ptr + at + 3 * WIDTH, dk, inside)
        v_sum += dv
        q_sum += dq
        k_sum += dk
    store_sums(sums_ptr, 1, v_sum, 4, WIDTH, BLOCK)
    store_sums(sums_ptr, 2, q_sum, 4, WIDTH, BLOCK)
    store_sums(sums_ptr, 3, k_sum, 4, WIDTH, BLOCK)


@triton.jit
def _before_silu(inputs: tl.tensor, gradients: tl.tensor, inside: tl.tensor, APPROXIMATE: tl.constexpr) -> tl.tensor:
    return load(gradients, inside) * silu_and_slope(load(inputs, inside), APPROXIMATE)[1]
