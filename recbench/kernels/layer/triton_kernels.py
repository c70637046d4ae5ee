"""The layer's Triton kernels that work on tiles of whole rows. They compute in float32.

    norm   LN(X), before the product with W1
    silu   the SiLU of V, Q and K, after it
    gate   Dropout(SiLU(U) ⊙ LN(A)), before the product with W2. U is the first part of [tokens, 4, WIDTH].
           With META, it is Dropout([SiLU(U), A, SiLU(U) ⊙ LN(A)]).

A tile is [ROWS, BLOCK / 8, 8]. A thread holds the last dimension: 16 bytes of a 16-bit type, and one call of Philox.

Where ranks split the columns, the gate's norm needs two means for each token over all of them. Its kernels then run
twice: with MEANS="write" they only give those over their own columns, and with "read" they take the ranks' average.
Otherwise MEANS is "own", and they run once.

Given a `factor`, a kernel writes the product's operand in FP8. BF16 says which 16-bit type the layer has.
"""

import triton
import triton.language as tl

from recbench.kernels.layer.triton_operands import note_peak, store_operand
from recbench.kernels.triton_common import silu_and_slope


@triton.jit(do_not_specialize=["tokens"])
def norm_forward(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    copy_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    peak_ptr: tl.tensor,
    tokens: tl.tensor,
    BF16: tl.constexpr,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """It can also copy x, for the product with W2 to add to. A copy by itself would have to read x again."""
    columns, peak = tile_columns(BLOCK), tl.zeros((ROWS, BLOCK // 8), tl.float32)
    weight, bias = load(weight_ptr + columns, columns < WIDTH), load(bias_ptr + columns, columns < WIDTH)
    for tile in tl.range(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = tile_rows(tile, ROWS)
        at, inside = rows * WIDTH + columns, (rows < tokens) & (columns < WIDTH)
        x = load(x_ptr + at, inside)
        if copy_ptr is not None:
            tl.store(copy_ptr + at, x, inside)
        mean, inverse_deviation = row_statistics(x, inside, EPS, WIDTH)
        normed = tl.fma((x - mean) * inverse_deviation, weight, bias)
        peak = store_operand(normed_ptr + at, normed, inside, factor_ptr, peak, BF16)
        store_pair(statistics_ptr, rows, tokens, mean, inverse_deviation)
    note_peak(peak_ptr, peak)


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
        d_residual = 0.0 if d_residual_ptr is None else load(d_residual_ptr + at, inside)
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
    x_ptr: tl.tensor,
    activated_ptr: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    PARTS: tl.constexpr,
    APPROXIMATE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Both are [tokens, PARTS, WIDTH], with two or three parts. The rows of x are STRIDE apart."""
    columns = tile_columns(BLOCK)
    for tile in tl.range(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = tile_rows(tile, ROWS)
        inside = (rows < tokens) & (columns < WIDTH)
        source, target = x_ptr + rows * STRIDE + columns, activated_ptr + rows * (PARTS * WIDTH) + columns
        first, second = load(source, inside), load(source + WIDTH, inside)  # All loads are under way before a store.
        if PARTS == 3:
            tl.store(target + 2 * WIDTH, silu_and_slope(load(source + 2 * WIDTH, inside), APPROXIMATE)[0], inside)
        tl.store(target, silu_and_slope(first, APPROXIMATE)[0], inside)
        tl.store(target + WIDTH, silu_and_slope(second, APPROXIMATE)[0], inside)


@triton.jit(do_not_specialize=["tokens"])
def gate_forward(
    attended_ptr: tl.tensor,
    uvqk_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    gated_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    peak_ptr: tl.tensor,
    means_ptr: tl.tensor,
    tokens: tl.tensor,
    BF16: tl.constexpr,
    META: tl.constexpr,
    MEANS: tl.constexpr,
    EPS: tl.constexpr,
    DROPPED: tl.constexpr,
    APPROXIMATE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    GATED: tl.constexpr = 3 * WIDTH if META else WIDTH
    columns, peak = tile_columns(BLOCK), tl.zeros((ROWS, BLOCK // 8), tl.float32)
    weight, bias = load(weight_ptr + columns, columns < WIDTH), load(bias_ptr + columns, columns < WIDTH)
    seed = tl.load(seed_ptr) if DROPPED > 0 else 0
    for tile in tl.range(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = tile_rows(tile, ROWS)
        inside = (rows < tokens) & (columns < WIDTH)
        attended = load(attended_ptr + rows * WIDTH + columns, inside)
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
            gate, target = silu_and_slope(u, APPROXIMATE)[0], gated_ptr + rows * GATED + columns
            if META:
                kept = gate * _kept(seed, rows, 1, DROPPED, BLOCK)
                peak = store_operand(target, kept, inside, factor_ptr, peak, BF16)
                kept = attended * _kept(seed, rows, 2, DROPPED, BLOCK)
                peak = store_operand(target + WIDTH, kept, inside, factor_ptr, peak, BF16)
            gated = gate * tl.fma((attended - mean) * inverse_deviation, weight, bias)
            gated *= _kept(seed, rows, 0, DROPPED, BLOCK)
            peak = store_operand(target + (GATED - WIDTH), gated, inside, factor_ptr, peak, BF16)
            store_pair(statistics_ptr, rows, tokens, mean, inverse_deviation)
    note_peak(peak_ptr, peak)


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
    sums_ptr: tl.tensor,
    gated_ptr: tl.tensor,
    d_uvqk_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    peak_ptr: tl.tensor,
    means_ptr: tl.tensor,
    tokens: tl.tensor,
    BF16: tl.constexpr,
    META: tl.constexpr,
    MEANS: tl.constexpr,
    DROPPED: tl.constexpr,
    APPROXIMATE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Fills the first part of `d_uvqk`. `gated`, unless None, gets the forward result again.

    `sums` gets the gradients of the norm's weight, of its bias, and of U's part of b1.
    """
    GATED: tl.constexpr = 3 * WIDTH if META else WIDTH
    columns, peak = tile_columns(BLOCK), tl.zeros((ROWS, BLOCK // 8), tl.float32)
    weight, bias = load(weight_ptr + columns, columns < WIDTH), load(bias_ptr + columns, columns < WIDTH)
    seed = tl.load(seed_ptr) if DROPPED > 0 else 0
    d_weight = tl.zeros((ROWS, BLOCK // 8, 8), tl.float32)
    d_bias = tl.zeros((ROWS, BLOCK // 8, 8), tl.float32)
    u_sum = tl.zeros((ROWS, BLOCK // 8, 8), tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = tile_rows(tile, ROWS)
        at, u_at, gated_at = rows * WIDTH + columns, rows * (4 * WIDTH) + columns, rows * GATED + columns
        inside = (rows < tokens) & (columns < WIDTH)
        d_gated, attended = load(d_gated_ptr + gated_at + (GATED - WIDTH), inside), load(attended_ptr + at, inside)
        gate, slope = silu_and_slope(load(uvqk_ptr + u_at, inside), APPROXIMATE)
        mean, inverse_deviation = load_pair(statistics_ptr, rows, tokens)
        standard = (attended - mean) * inverse_deviation
        normed, kept = tl.fma(standard, weight, bias), _kept(seed, rows, 0, DROPPED, BLOCK)
        d_gated *= kept
        d_gate, d_normed = d_gated * normed, d_gated * gate
        d_standard = d_normed * weight
        if MEANS == "read":
            shift, stretch = load_pair(means_ptr, rows, tokens)
        else:
            shift, stretch = row_means(d_standard, d_standard * standard, WIDTH)
        if MEANS == "write":
            store_pair(means_ptr, rows, tokens, shift, stretch)
        else:
            d_attended = (d_standard - shift - standard * stretch) * inverse_deviation
            if META:
                u_kept, a_kept = _kept(seed, rows, 1, DROPPED, BLOCK), _kept(seed, rows, 2, DROPPED, BLOCK)
                d_gate = tl.fma(load(d_gated_ptr + gated_at, inside), u_kept, d_gate)
                d_attended = tl.fma(load(d_gated_ptr + gated_at + WIDTH, inside), a_kept, d_attended)
            if gated_ptr is not None:
                if META:
                    tl.store(gated_ptr + gated_at, gate * u_kept, inside)
                    tl.store(gated_ptr + gated_at + WIDTH, attended * a_kept, inside)
                tl.store(gated_ptr + gated_at + (GATED - WIDTH), gate * normed * kept, inside)
            du = d_gate * slope
            peak = store_operand(d_uvqk_ptr + u_at, du, inside, factor_ptr, peak, BF16)
            tl.store(d_attended_ptr + at, d_attended, inside)
            u_sum += du
            d_weight = tl.fma(d_normed, standard, d_weight)
            d_bias += d_normed
    if MEANS != "write":
        store_sums(sums_ptr, 0, d_weight, 3, WIDTH, BLOCK)
        store_sums(sums_ptr, 1, d_bias, 3, WIDTH, BLOCK)
        store_sums(sums_ptr, 2, u_sum, 3, WIDTH, BLOCK)
    note_peak(peak_ptr, peak)


@triton.jit
def _kept(
    seed: tl.tensor, rows: tl.tensor, PART: tl.constexpr, DROPPED: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Each part of the gate's result has its own draws."""
    return dropout_factors(seed ^ PART, rows, DROPPED, rows.shape[0], BLOCK) if DROPPED > 0 else 1.0


@triton.jit
def tile_columns(BLOCK: tl.constexpr) -> tl.tensor:
    return tl.arange(0, BLOCK // 8)[None, :, None] * 8 + tl.arange(0, 8)[None, None, :]


@triton.jit
def tile_rows(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """In 64 bits, as a batch can have more than 2³¹ elements."""
    return (tile * ROWS + tl.arange(0, ROWS)[:, None, None]).to(tl.int64)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def load_pair(pairs: tl.tensor, rows: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """From [tokens, 2]."""
    return load(pairs + 2 * rows, rows < tokens), load(pairs + 2 * rows + 1, rows < tokens)


@triton.jit
def store_pair(pairs: tl.tensor, rows: tl.tensor, tokens: tl.tensor, first: tl.tensor, second: tl.tensor) -> None:
    tl.store(pairs + 2 * rows, first, rows < tokens)
    tl.store(pairs + 2 * rows + 1, second, rows < tokens)


@triton.jit
def store_sums(
    sums: tl.tensor,
    part: tl.constexpr,
    values: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """This program's share of a sum over tokens, into [programs, PARTS, WIDTH]. Atomics would not be deterministic."""
    columns = tile_columns(BLOCK)
    start = (tl.program_id(0) * PARTS + part) * WIDTH
    tl.store(sums + start + columns, tl.sum(values, 0, keep_dims=True), columns < WIDTH)


@triton.jit
def row_mean(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.sum(x, 2), 1)[:, None, None] * (1.0 / WIDTH)


@triton.jit
def row_means(x: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Both in one round between the warps."""
    first, second = tl.split(tl.sum(tl.join(tl.sum(x, 2), tl.sum(y, 2)), 1) * (1.0 / WIDTH))
    return first[:, None, None], second[:, None, None]


@triton.jit
def row_statistics(x: tl.tensor, inside: tl.tensor, EPS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The mean, and one over the standard deviation."""
    mean = row_mean(x, WIDTH)
    centred = tl.where(inside, x - mean, 0.0)
    return mean, tl.rsqrt(row_mean(centred * centred, WIDTH) + EPS)


@triton.jit
def dropout_factors(
    seed: tl.tensor, rows: tl.tensor, DROPPED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """0 with probability DROPPED / 2¹⁶, and otherwise what keeps the mean. They depend only on seed, row and column."""
    zero = tl.zeros((ROWS, BLOCK // 8, 1), tl.uint32)
    group = tl.arange(0, BLOCK // 8)[None, :, None].to(tl.uint32)
    # Seven rounds are the fewest that pass BigCrush.
    a, b, c, d = tl.philox(seed, zero + group, zero + rows.to(tl.uint32), zero, zero, 7)
    lane = tl.arange(0, 8)[None, None, :]
    word = tl.where(lane < 4, tl.where(lane < 2, a, b), tl.where(lane < 6, c, d))
    bits = tl.where(lane % 2 == 0, word & 0xFFFF, word >> 16)
    return tl.where(bits >= DROPPED, 65536.0 / (65536 - DROPPED), 0.0)
