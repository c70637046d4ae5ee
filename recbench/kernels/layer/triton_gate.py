"""The kernels of the gate: Dropout(SiLU(U) ⊙ LN(A)). U is the first part of [tokens, 4, WIDTH].

Where ranks split the columns, the norm needs two means for each token over all of them. A kernel then runs twice: with
MEANS="write" it only gives those over its own columns, and with "read" it takes the ranks' average. Otherwise MEANS is
"own", and it runs once.
"""

import triton
import triton.language as tl

from recbench.kernels.layer.triton_rows import (
    dropout_factors,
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
def gate_forward(
    attended_ptr: tl.tensor,
    uvqk_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    gated_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    means_ptr: tl.tensor,
    tokens: tl.tensor,
    MEANS: tl.constexpr,
    EPS: tl.constexpr,
    DROPPED: tl.constexpr,
    APPROXIMATE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    columns = tile_columns(BLOCK)
    weight, bias = load(weight_ptr + columns, columns < WIDTH), load(bias_ptr + columns, columns < WIDTH)
    if DROPPED > 0:
        seed = tl.load(seed_ptr)
    for tile in tl.range(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = tile_rows(tile, ROWS)
        at, inside = rows * WIDTH + columns, (rows < tokens) & (columns < WIDTH)
        attended = load(attended_ptr + at, inside)
        if MEANS == "write":
            mean, mean_square = row_means(attended, attended * attended, WIDTH)
            store_pair(means_ptr, rows, tokens, mean, mean_square)
        else:
            u = load(uvqk_ptr + rows * (4 * WIDTH) + columns, inside)
            if MEANS == "read":
                mean, mean_square = load_pair(means_ptr, rows, tokens)
                inverse_deviation = tl.rsqrt(tl.maximum(mean_square - mean * mean, 0.0) + EPS)
            else:
                mean, inverse_deviation = row_statistics(attended, inside, EPS, WIDTH)
            gated = silu_and_slope(u, APPROXIMATE)[0] * tl.fma((attended - mean) * inverse_deviation, weight, bias)
            if DROPPED > 0:
                gated *= dropout_factors(seed, rows, DROPPED, ROWS, BLOCK)
            tl.store(gated_ptr + at, gated, inside)
            store_pair(statistics_ptr, rows, tokens, mean, inverse_deviation)


@triton.jit(do_not_specialize=["tokens"])
def gate_backward(
    d_gated_ptr: tl.tensor,
    attended_ptr: tl.tensor,
    uvqk_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    d_attended_ptr: tl.tensor,
    d_uvqk_ptr: tl.tensor,
    norm_sums_ptr: tl.tensor,
    uvqk_sums_ptr: tl.tensor,
    gated_ptr: tl.tensor,
    means_ptr: tl.tensor,
    tokens: tl.tensor,
    MEANS: tl.constexpr,
    DROPPED: tl.constexpr,
    APPROXIMATE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Fills the first part of `d_uvqk` and of `uvqk_sums`. `gated`, unless None, gets the forward result again."""
    columns = tile_columns(BLOCK)
    weight, bias = load(weight_ptr + columns, columns < WIDTH), load(bias_ptr + columns, columns < WIDTH)
    if DROPPED > 0:
        seed = tl.load(seed_ptr)
    d_weight = tl.zeros((ROWS, BLOCK // 8, 8), tl.float32)
    d_bias = tl.zeros((ROWS, BLOCK // 8, 8), tl.float32)
    u_sum = tl.zeros((ROWS, BLOCK // 8, 8), tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = tile_rows(tile, ROWS)
        at, u_at = rows * WIDTH + columns, rows * (4 * WIDTH) + columns
        inside = (rows < tokens) & (columns < WIDTH)
        d_gated, attended = load(d_gated_ptr + at, inside), load(attended_ptr + at, inside)
        gate, slope = silu_and_slope(load(uvqk_ptr + u_at, inside), APPROXIMATE)
        mean, inverse_deviation = load_pair(statistics_ptr, rows, tokens)
        standard = (attended - mean) * inverse_deviation
        normed = tl.fma(standard, weight, bias)
        gated = gate * normed
        if DROPPED > 0:
            factors = dropout_factors(seed, rows, DROPPED, ROWS, BLOCK)
            gated *= factors
            d_gated *= factors
        d_normed = d_gated * gate
        d_standard = d_normed * weight
        if MEANS != "write":
            if gated_ptr is not None:
                tl.store(gated_ptr + at, gated, inside)
            du = d_gated * normed * slope
            tl.store(d_uvqk_ptr + u_at, du, inside)
            u_sum += du
            d_weight = tl.fma(d_normed, standard, d_weight)
            d_bias += d_normed
        if MEANS == "read":
            shift, stretch = load_pair(means_ptr, rows, tokens)
        else:
            shift, stretch = row_means(d_standard, d_standard * standard, WIDTH)
        if MEANS == "write":
            store_pair(means_ptr, rows, tokens, shift, stretch)
        else:
            tl.store(d_attended_ptr + at, (d_standard - shift - standard * stretch) * inverse_deviation, inside)
    if MEANS != "write":
        store_sums(norm_sums_ptr, 0, d_weight, 2, WIDTH, BLOCK)
        store_sums(norm_sums_ptr, 1, d_bias, 2, WIDTH, BLOCK)
        store_sums(uvqk_sums_ptr, 0, u_sum, 4, WIDTH, BLOCK)
