"""The layer's Triton kernels. Each works on tiles of whole rows, and computes in float32.

    norm   LN(X), before the product with W1
    silu   the SiLU of V, Q and K, after it
    gate   Dropout(SiLU(U) ⊙ LN(A)), before the product with W2. U is the first part of [tokens, 4, WIDTH].

A tile is [ROWS, BLOCK / 8, 8]. A thread holds the last dimension: 16 bytes of a 16-bit type, and one call of Philox.

Where ranks split the columns, the gate's norm needs two means for each token over all of them. Its kernels then run
twice: with MEANS="write" they only give those over their own columns, and with "read" they take the ranks' average.
Otherwise MEANS is "own", and they run once.
"""

import triton
import triton.language as tl

from recbench.kernels.triton_common import silu_and_slope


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


@triton.jit
def _before_silu(inputs: tl.tensor, gradients: tl.tensor, inside: tl.tensor, APPROXIMATE: tl.constexpr) -> tl.tensor:
    return load(gradients, inside) * silu_and_slope(load(inputs, inside), APPROXIMATE)[1]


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
