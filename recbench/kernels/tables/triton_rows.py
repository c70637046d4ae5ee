"""Reading, moving and training rows in Triton. Rows may be in host memory, which kernels address over the bus."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from recbench.kernels.tables import hashing
from recbench.kernels.tables.arguments import (
    ADAM_BETAS,
    PAST_ALL_ROWS,
    Bags,
    FirstValues,
    Groups,
    Rows,
    Staged,
    Status,
    TableOffsets,
    UpdateRule,
)
from recbench.kernels.tables.triton_common import (
    columns_for,
    count_of,
    grid_over,
    mix,
    own_lanes,
    place_among,
    shift_right,
    sum_blocks,
)

_INITIALIZE_BLOCK, _SCAN_BLOCK = 128, 1024
_TRANSFER_PROGRAMS = 16
"""Enough to keep the bus busy. More would only slow the batch that is computing."""
_TRANSFER_WORDS, _GATHER_VALUES = 8192, 2048
"""In one program's tile."""
_POOL_VALUES, _UPDATE_VALUES = 512, 512
"""For each warp."""
_POOL_AHEAD, _UPDATE_AHEAD, _SUM_AHEAD = 4, 2, 4
"""Several loads in flight hide one another's latency."""
_UPDATE_PROGRAMS = 16384
"""They take turns through the rows, as a program for each tile of lanes would mostly find none."""
_CHUNK, _CHUNKS_IN_A_BLOCK = 32, 32
_SUM_WARPS, _WIDTH, _EVICT = 4, 8, ""
_PAST_ALL_ROWS = tl.constexpr(PAST_ALL_ROWS)
_GOLDEN, _RENEWED = tl.constexpr(hashing.GOLDEN), tl.constexpr(Status.RENEWED.value)
_MEAN_DECAY, _SQUARE_DECAY = (tl.constexpr(beta) for beta in ADAM_BETAS)


def initialize(
    target: Rows, rows: Tensor, status: Tensor, ids: Tensor, offsets: TableOffsets, first: FirstValues
) -> None:
    layout, columns = target.layout, columns_for(target.layout.dim)
    _initialize[grid_over(len(ids), offsets.tables, _INITIALIZE_BLOCK)](
        offsets.bounds, len(ids), offsets.tables, target.weights, target.records, rows, status, ids, *first,
        layout.dim, target.weights.stride(0), layout.weight_words, layout.words, columns,
        columns_for(layout.words - layout.weight_words), min(max(1, 1024 // columns), 32), _INITIALIZE_BLOCK,
    )  # fmt: skip


@triton.jit(do_not_specialize=["lanes", "tables"])
def _initialize(
    bounds: tl.tensor, lanes: tl.tensor, tables: tl.tensor, weights: tl.tensor, records: tl.tensor, rows: tl.tensor,
    status: tl.tensor, ids: tl.tensor, salts: tl.tensor, init_ranges: tl.tensor, first_column: tl.tensor,
    center: tl.tensor, DIM: tl.constexpr, STRIDE: tl.constexpr, STATE_AT: tl.constexpr, WORDS: tl.constexpr,
    COLUMNS: tl.constexpr, STATE_COLUMNS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at, table, _, end = own_lanes(bounds, lanes, tables, BLOCK)
    salt, scale = tl.load(salts + table), tl.load(init_ranges + table) * (1 / 0x800000)
    new = tl.load(status + at, at < end, other=0) >= _RENEWED
    turn, count, done = place_among(new), count_of(new), 0
    column, word = tl.arange(0, COLUMNS)[None, :], STATE_AT + tl.arange(0, STATE_COLUMNS)[None, :]
    while done < count:
        # Few lanes are new. Picking the next ROWS of those keeps the tile full.
        chosen = new[None, :] & (turn[None, :] == done + tl.arange(0, ROWS)[:, None])
        lane = tl.max(tl.where(chosen, at[None, :], -1), axis=1)
        row = tl.load(rows + lane, lane >= 0, other=-1).to(tl.int64)[:, None]
        seed = mix(tl.load(ids + lane, lane >= 0, other=0) ^ salt)
        bits = mix(seed[:, None] + ((first_column + column) // 2 + 1).to(tl.int64) * _GOLDEN)
        bits = tl.where(column % 2 == 0, bits, shift_right(bits, 32)).to(tl.int32)
        values = ((bits & 0xFFFFFF) - 0x800000).to(tl.float32) * scale + center
        tl.store(weights + row * STRIDE + column, values, (row >= 0) & (column < DIM))
        tl.store(records + row * WORDS + word, 0.0, (row >= 0) & (word < WORDS))
        done += ROWS


def exchange(near: Rows, slots: Tensor, far: Rows, save: Tensor | None = None, load: Tensor | None = None) -> None:
    """In the order of the far rows. Translating host addresses bounds a random order, at half the bus's speed."""
    columns = columns_for(near.layout.words)
    shape = near.layout.words, far.layout.words, columns, min(max(1, _TRANSFER_WORDS // columns), 128)
    for rows, saving in ((save, True), (load, False)):
        if rows is not None:
            in_order = rows.int().sort(descending=True)
            _transfer[(_TRANSFER_PROGRAMS,)](near.records, slots, far.records, *in_order, len(slots), saving, *shape)


@triton.jit(do_not_specialize=["lanes"])
def _transfer(
    near: tl.tensor, slots: tl.tensor, far: tl.tensor, rows: tl.tensor, order: tl.tensor, lanes: tl.tensor,
    SAVING: tl.constexpr, WORDS: tl.constexpr, FAR_WORDS: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """`rows` descends, so a program is done at its first -1."""
    start, word = tl.program_id(0) * ROWS, tl.arange(0, COLUMNS)[None, :]
    while tl.load(rows + start, start < lanes, other=-1) >= 0:
        at = start + tl.arange(0, ROWS)
        row = tl.load(rows + at, at < lanes, other=-1)
        slot = tl.load(slots + tl.load(order + at, at < lanes, other=0), row >= 0, other=-1)
        row, slot = row.to(tl.int64)[:, None], slot.to(tl.int64)[:, None]
        here, there, inside = near + slot * WORDS + word, far + row * FAR_WORDS + word, (slot >= 0) & (word < WORDS)
        if SAVING:
            tl.store(there, tl.load(here, inside), inside)
        else:
            tl.store(here, tl.load(there, inside), inside)
        start += tl.num_programs(0) * ROWS


def gather(source: Rows, rows: Tensor, dtype: torch.dtype) -> Tensor:
    dim, columns = source.layout.dim, columns_for(source.layout.dim)
    out, tile = rows.new_empty((len(rows), dim), dtype=dtype), max(1, _GATHER_VALUES // columns)
    _gather[(-(-len(out) // tile),)](source.weights, rows, out, len(out), dim, source.weights.stride(0), columns, tile)
    return out


@triton.jit(do_not_specialize=["lanes"])
def _gather(
    weights: tl.tensor, rows: tl.tensor, out: tl.tensor, lanes: tl.tensor, DIM: tl.constexpr, STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    place, column = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, COLUMNS)[None, :]
    values = _read(weights, tl.load(rows + place, place < lanes, other=-1), column, DIM, STRIDE)
    tl.store(out + place * DIM + column, values, (place < lanes) & (column < DIM))


def pool(source: Rows, rows: Tensor, bags: Bags, dtype: torch.dtype) -> Tensor:
    dim, samples, (columns, tile, warps) = source.layout.dim, bags.samples, _tiling(source.layout.dim, _POOL_VALUES)
    out = rows.new_empty((samples, bags.tables * dim), dtype=dtype)
    _pool[-(-samples // tile), bags.tables](
        source.weights, rows, bags.offsets, bags.weights, out, samples, dim, source.weights.stride(0), columns, tile,
        _POOL_AHEAD, min(_WIDTH, columns), num_warps=warps,
    )  # fmt: skip
    return out


def _tiling(dim: int, values_a_warp: int) -> tuple[int, int, int]:
    """Columns, rows and warps. With one warp where it will do, no thread waits at a barrier for another."""
    columns = columns_for(dim)
    return columns, min(max(1, values_a_warp // columns), 16), min(max(1, columns // values_a_warp), 16)


@triton.jit(do_not_specialize=["samples"])
def _pool(
    weights: tl.tensor, rows: tl.tensor, offsets: tl.tensor, id_weights: tl.tensor, out: tl.tensor, samples: tl.tensor,
    DIM: tl.constexpr, STRIDE: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr, AHEAD: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    # Two-dimensional throughout, so that each thread reads what it needs itself.
    bag, place, end, inside = _own_bags(offsets, samples, TILE)
    column, total = tl.max_contiguous(tl.arange(0, COLUMNS), WIDTH)[None, :], tl.zeros([TILE, COLUMNS], tl.float32)
    left = tl.max(end - place)
    while left > 0:
        for ahead in tl.static_range(AHEAD):
            wanted = place + ahead < end
            values = _read(weights, tl.load(rows + place + ahead, wanted, other=-1), column, DIM, STRIDE)
            if id_weights is not None:
                values *= tl.load(id_weights + place + ahead, wanted, other=0)
            total += values
        place, left = place + AHEAD, left - AHEAD
    tl.store(out + bag.to(tl.int64) * DIM + column, total, inside & (column < DIM))


@triton.jit
def _own_bags(
    offsets: tl.tensor, samples: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each is [TILE, 1]: a bag's place among the sums, the range of its ids, and whether there is such a bag."""
    table, sample = tl.program_id(1), tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    own, inside = offsets + table * samples + sample, sample < samples
    return sample * tl.num_programs(1) + table, tl.load(own, inside, other=0), tl.load(own + 1, inside, other=0), inside


@triton.jit
def _read(weights: tl.tensor, row: tl.tensor, column: tl.tensor, DIM: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    return tl.load(weights + row.to(tl.int64) * STRIDE + column, (row >= 0) & (column < DIM), other=0).to(tl.float32)


def number_bags(bags: Bags, lanes: int) -> Tensor:
    bag_of, tile = bags.offsets.new_empty(lanes, dtype=torch.int32), 64
    _number_bags[-(-bags.samples // tile), bags.tables](bags.offsets, bag_of, bags.samples, tile, 16)
    return bag_of


@triton.jit(do_not_specialize=["samples"])
def _number_bags(
    offsets: tl.tensor, bag_of: tl.tensor, samples: tl.tensor, TILE: tl.constexpr, IDS: tl.constexpr
) -> None:
    bag, start, end, _ = _own_bags(offsets, samples, TILE)
    place, left = start + tl.arange(0, IDS)[None, :], tl.max(end - start)
    while left > 0:
        tl.store(bag_of + place, bag, place < end)
        place, left = place + IDS, left - IDS


def group(rows: Tensor, bag_of: Tensor | None = None, weights: Tensor | None = None) -> Groups:
    lanes, blocks = len(rows), len(rows) // _SCAN_BLOCK + 1
    groups = Groups(
        torch.empty_like(rows), rows.new_empty(1), rows.new_empty(lanes + 1), *rows.sort(stable=True),
        torch.empty_like(rows), None if weights is None else torch.empty_like(weights),
    )  # fmt: skip
    counts = rows.new_empty(blocks)
    _count_groups[(blocks,)](groups.term_rows, counts, lanes, _SCAN_BLOCK)
    _number_groups[(blocks,)](*groups, bag_of, weights, counts, lanes, _SCAN_BLOCK)
    return groups


@triton.jit
def _own_terms(term_rows: tl.tensor, lanes: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's terms, their rows, and whether each is the first of its row."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(term_rows + at, at < lanes, other=-1)
    return at, row, row > tl.load(term_rows + at - 1, (at > 0) & (at < lanes), other=-1)


@triton.jit(do_not_specialize=["lanes"])
def _count_groups(term_rows: tl.tensor, counts: tl.tensor, lanes: tl.tensor, BLOCK: tl.constexpr) -> None:
    tl.store(counts + tl.program_id(0), count_of(_own_terms(term_rows, lanes, BLOCK)[2]))


@triton.jit(do_not_specialize=["lanes"])
def _number_groups(
    rows: tl.tensor, size: tl.tensor, starts: tl.tensor, term_rows: tl.tensor, places: tl.tensor, sources: tl.tensor,
    factors: tl.tensor, bag_of: tl.tensor, id_weights: tl.tensor, counts: tl.tensor, lanes: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at, row, opens = _own_terms(term_rows, lanes, BLOCK)
    source = tl.load(places + at, at < lanes, other=0).to(tl.int32)
    if id_weights is not None:
        tl.store(factors + at, tl.load(id_weights + source, at < lanes), at < lanes)
    if bag_of is not None:
        source = tl.load(bag_of + source, at < lanes)
    tl.store(sources + at, source, at < lanes)

    before, total = sum_blocks(counts, tl.num_programs(0), tl.program_id(0))
    lane = before + place_among(opens)
    tl.store(rows + lane, row, opens)
    tl.store(rows + at, _PAST_ALL_ROWS, (at >= total) & (at < lanes))
    tl.store(starts + lane, at, opens)
    tl.store(starts + at, lanes, at == total)
    tl.store(size, total, tl.program_id(0) == 0)


def update(target: Rows, groups: Groups, gradient: Tensor, rule: UpdateRule, staged: Staged | None = None) -> None:
    """Sums each row's terms and steps it, without atomics.

    Under a power law, a few rows have most of the terms. A first kernel sums each chunk of terms, and each block of
    chunks, that is all of one row. So the second has few left to add for any row.
    """
    layout, lanes, (columns, tile, warps) = target.layout, len(groups.rows), _tiling(target.layout.dim, _UPDATE_VALUES)
    if not lanes:
        return
    # The gradient of bags is often some columns of a wider matrix, which is not worth a copy.
    gradient = gradient if gradient.stride(1) == 1 else gradient.contiguous()
    lie = (1, layout.dim) if gradient.is_contiguous() else (gradient.shape[1] // layout.dim, gradient.stride(0))
    blocks, summed = -(-lanes // (_CHUNK * _CHUNKS_IN_A_BLOCK)), min(columns, 128)
    chunk_sums = gradient.new_empty((blocks * _CHUNKS_IN_A_BLOCK, layout.dim), dtype=torch.float32)
    terms = gradient, groups.sources, groups.factors, chunk_sums, chunk_sums.new_empty((blocks, layout.dim))
    shape = *lie, layout.dim, _CHUNK, _CHUNKS_IN_A_BLOCK
    grid = blocks, -(-layout.dim // summed)
    _sum_chunks[grid](*terms, groups.term_rows, lanes, *shape, summed, _SUM_AHEAD, num_warps=_SUM_WARPS)

    near = (staged.source.weights, staged.slots, groups.places) if staged else (None, None, None)
    _update[(min(-(-lanes // tile), _UPDATE_PROGRAMS),)](
        *terms, groups.rows, groups.size, groups.starts, target.weights, target.records, *near, rule.on_device,
        *rule._replace(on_device=None).rates, rule.eps, rule.name, *shape, target.weights.stride(0),
        staged and staged.source.weights.stride(0), layout.weight_words, layout.words, columns, tile, _UPDATE_AHEAD,
        min(_WIDTH, columns), _EVICT, num_warps=warps,
    )  # fmt: skip


@triton.jit
def _term(
    vectors: tl.tensor, sources: tl.tensor, factors: tl.tensor, at: tl.tensor, wanted: tl.tensor, column: tl.tensor,
    ABREAST: tl.constexpr, PITCH: tl.constexpr, DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The matrix `vectors` has ABREAST of them in each line, and its lines are PITCH values apart."""
    source = at
    if sources is not None:
        source = tl.load(sources + at, wanted, other=0)
    source = source.to(tl.uint32)
    first = vectors + (source // ABREAST).to(tl.int64) * PITCH + (source % ABREAST).to(tl.int32) * DIM
    term = tl.load(first + column, wanted & (column < DIM), other=0).to(tl.float32)
    if factors is not None:
        term *= tl.load(factors + at, wanted, other=0)
    return term


@triton.jit(do_not_specialize=["lanes"])
def _sum_chunks(
    gradient: tl.tensor, sources: tl.tensor, factors: tl.tensor, chunk_sums: tl.tensor, block_sums: tl.tensor,
    term_rows: tl.tensor, lanes: tl.tensor, ABREAST: tl.constexpr, PITCH: tl.constexpr, DIM: tl.constexpr,
    CHUNK: tl.constexpr, CHUNKS: tl.constexpr, COLUMNS: tl.constexpr, AHEAD: tl.constexpr,
) -> None:  # fmt: skip
    block, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    chunk = block * CHUNKS + tl.arange(0, CHUNKS)[:, None]
    at, inside = chunk * CHUNK, (chunk + 1) * CHUNK <= lanes
    row = tl.load(term_rows + at, inside, other=-1)
    whole = (row >= 0) & (row == tl.load(term_rows + at + CHUNK - 1, inside, other=-1))
    if count_of(whole) > 0:
        total = tl.zeros([CHUNKS, COLUMNS], tl.float32)
        for done in range(0, CHUNK, AHEAD):
            for ahead in tl.static_range(AHEAD):
                total += _term(gradient, sources, factors, at + done + ahead, whole, column, ABREAST, PITCH, DIM)
        tl.store(chunk_sums + chunk.to(tl.int64) * DIM + column, total, whole & (column < DIM))
        tl.store(block_sums + block.to(tl.int64) * DIM + column, tl.sum(total, axis=0, keep_dims=True), column < DIM)


@triton.jit
def _add_loose(
    total: tl.tensor, vectors: tl.tensor, sources: tl.tensor, factors: tl.tensor, start: tl.tensor, end: tl.tensor,
    column: tl.tensor, ABREAST: tl.constexpr, PITCH: tl.constexpr, DIM: tl.constexpr, BUNCH: tl.constexpr,
    AHEAD: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Adds the terms from `start` to `end`, but for the aligned bunches of them. Returns the range of those too."""
    first = (start.to(tl.uint32) + (BUNCH - 1)) // BUNCH
    last = tl.maximum(end.to(tl.uint32) // BUNCH, first)
    leap_at, leap = (first * BUNCH).to(tl.int32), ((last - first) * BUNCH).to(tl.int32)
    left = tl.max(end - start - leap)
    while left > 0:
        for ahead in tl.static_range(AHEAD):
            at = start + ahead + tl.where(start + ahead >= leap_at, leap, 0)
            total += _term(vectors, sources, factors, at, at < end, column, ABREAST, PITCH, DIM)
        start, left = start + AHEAD, left - AHEAD
    return total, first.to(tl.int32), last.to(tl.int32)


@triton.jit
def _update(
    gradient: tl.tensor, sources: tl.tensor, factors: tl.tensor, chunk_sums: tl.tensor, block_sums: tl.tensor,
    rows: tl.tensor, size: tl.tensor, starts: tl.tensor, weights: tl.tensor, records: tl.tensor, staged: tl.tensor,
    slots: tl.tensor, places: tl.tensor, rates: tl.tensor, lr: tl.tensor, mean_bias: tl.tensor, square_bias: tl.tensor,
    eps: tl.tensor, RULE: tl.constexpr, ABREAST: tl.constexpr, PITCH: tl.constexpr, DIM: tl.constexpr,
    CHUNK: tl.constexpr, CHUNKS: tl.constexpr, STRIDE: tl.constexpr, STAGED_STRIDE: tl.constexpr,
    STATE_AT: tl.constexpr, WORDS: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr, AHEAD: tl.constexpr,
    WIDTH: tl.constexpr, EVICT: tl.constexpr,
) -> None:  # fmt: skip
    if rates is not None:
        lr, mean_bias = tl.load(rates).to(tl.float32), tl.load(rates + 1).to(tl.float32)
        square_bias = tl.load(rates + 2).to(tl.float32)
    first, count, column = (
        tl.program_id(0) * TILE,
        tl.load(size),
        tl.max_contiguous(tl.arange(0, COLUMNS), WIDTH)[None, :],
    )
    while first < count:
        lane = first + tl.arange(0, TILE)[:, None]
        live = lane < count
        row = tl.load(rows + lane, live, other=0).to(tl.int64)
        start, end = tl.load(starts + lane, live, other=0), tl.load(starts + lane + 1, live, other=0)
        inside, state = live & (column < DIM), records + row * WORDS + STATE_AT
        # The row is asked for first, as it may be on the host.
        if staged is not None:
            slot = tl.load(slots + tl.load(places + start, live, other=0), live, other=-1)
            values = _read(staged, slot, column, DIM, STAGED_STRIDE)
        else:
            values = tl.load(weights + row * STRIDE + column, inside, other=0, eviction_policy=EVICT).to(tl.float32)
        if RULE == "rowwise_adagrad":
            square = tl.load(state, live, other=0)
        if RULE == "adagrad":
            square = tl.load(state + column, inside, other=0, eviction_policy=EVICT)
        if RULE == "adam":
            mean, square = tl.load(state + column, inside, other=0), tl.load(state + DIM + column, inside, other=0)

        total = tl.zeros([TILE, COLUMNS], tl.float32)
        total, start, end = _add_loose(
            total, gradient, sources, factors, start, end, column, ABREAST, PITCH, DIM, CHUNK, AHEAD
        )
        if tl.max(end - start) > 0:
            total, start, end = _add_loose(
                total, chunk_sums, None, None, start, end, column, 1, DIM, DIM, CHUNKS, AHEAD
            )
            total = _add_loose(total, block_sums, None, None, start, end, column, 1, DIM, DIM, 2**30, AHEAD)[0]

        tl.debug_barrier()  # Several threads may have read a value that one of them now writes.
        if RULE == "rowwise_adagrad":
            square += tl.sum(total * total, axis=1, keep_dims=True) / DIM
            total /= tl.sqrt(square) + eps
            tl.store(state, square, live)
        if RULE == "adagrad":
            square += total * total
            total /= tl.sqrt(square) + eps
            tl.store(state + column, square, inside, eviction_policy=EVICT)
        if RULE == "adam":
            mean = _MEAN_DECAY * mean + (1 - _MEAN_DECAY) * total
            square = _SQUARE_DECAY * square + (1 - _SQUARE_DECAY) * total * total
            total = mean / mean_bias / (tl.sqrt(square / square_bias) + eps)
            tl.store(state + column, mean, inside)
            tl.store(state + DIM + column, square, inside)
        tl.store(weights + row * STRIDE + column, values - lr * total, inside, eviction_policy=EVICT)
        first += tl.num_programs(0) * TILE
