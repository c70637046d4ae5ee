"""Lists a batch's tiles of attention, from the sequences' lengths: one row for each program to run.

A strand is one head of one sequence, cut into blocks of queries and blocks of keys. A pair of blocks is visited if
some query in it may see some key. No program is launched for a tile that is not there, and long tiles start first.

Every row starts with its place: the sequence's start, length and index, the head, and the tile's first token.

The host makes the lists. For a `PaddedMask` the device does, and they have a size that fits any lengths. Their spare
rows belong to a sequence of length 0, and visit one block. So the kernels need no case for them, and store no result.
"""

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from recbench.kernels.devices import multiprocessors, to_device
from recbench.kernels.jagged import JaggedMask, PaddedMask, enumerate_jagged

WORKSPACE_BYTES = 2**30
"""For the score gradients of one round. Four times as much is hardly faster on the device."""
_QUERY_BYTES = 2**28
"""With more queries than this, the workspace grows in step, or the host would have too many rounds to launch."""
WIDEST_WITHOUT_WORKSPACE = 64
"""Up to this head dim, computing the score gradients again is quicker than a trip to memory."""
_TAIL_WAVES = 1.5

_Array = Any
"""NumPy's on the host, and torch's on the device."""


class BlockSizes(NamedTuple):
    queries: int
    keys: int

    def times(self, stripes: int) -> "BlockSizes":
        """The tokens that blocks of these sizes span, if each has the rows of one of so many stripes."""
        return BlockSizes(self.queries * stripes, self.keys * stripes)


class Round(NamedTuple):
    """The tiles of some strands, whose score gradients are in memory together."""

    key_tiles: range
    query_tiles: range


class BackwardPlan(NamedTuple):
    key_tiles: Tensor
    query_tiles: Tensor
    slots: Tensor
    """For each block of queries: plus a block of keys, the slot of that pair's score gradients."""
    slot_count: int
    rounds: list[Round]


def query_tiles(mask: JaggedMask, heads: int, sizes: BlockSizes) -> Tensor:
    """A tile is two blocks of queries. For each, its row has the blocks of keys [low, high), and its `slots`."""

    def make() -> Tensor:
        strands = _kind(mask)(mask, heads, sizes)
        return strands.query_tiles([0, strands.count], strands.xp.zeros_like(strands.low))[0]

    return mask.kept((query_tiles, heads, sizes), make)


def key_tiles(mask: JaggedMask, heads: int, sizes: BlockSizes) -> Tensor:
    """A tile is a block of keys. Its row has the blocks of queries [0, lead) and [low, high), and where its strand
    starts in `slots`."""

    def make() -> Tensor:
        strands = _kind(mask)(mask, heads, sizes)
        return strands.key_tiles([0, strands.count])[0]

    return mask.kept((key_tiles, heads, sizes), make)


def workspace_bytes(query_bytes: int) -> int:
    return WORKSPACE_BYTES * max(query_bytes, _QUERY_BYTES) // _QUERY_BYTES


def backward_plan(
    mask: JaggedMask, heads: int, sizes: BlockSizes, stripes: int = 1, query_bytes: int = 0
) -> BackwardPlan:
    """A round's 16-bit score gradients fit the workspace, unless one strand's alone do not, or if padded one head's."""
    most_slots, spans = workspace_bytes(query_bytes) // (2 * sizes.queries * sizes.keys), sizes.times(stripes)
    return mask.kept((backward_plan, heads, sizes, stripes), lambda: _kind(mask).plan(mask, heads, spans, most_slots))


def _kind(mask: JaggedMask) -> Any:
    return _DeviceStrands if isinstance(mask, PaddedMask) else _HostStrands


class _Blocks(NamedTuple):
    strand: _Array
    number: _Array
    """Within its strand."""
    strand_starts: _Array


class _Strands(ABC):
    """The longest come first. `firsts` is the first strand of each round, and then their count."""

    xp: Any
    """The library of its arrays."""

    def __init__(self, mask: JaggedMask, sizes: BlockSizes, places: list[_Array], longest: int) -> None:
        xp, self._places = self.xp, self.xp.stack(places)
        self.count, self.sizes, self._lengths = len(places[1]), sizes, places[1]
        self._context, self._device = mask.context, mask.offsets.device
        self._window = longest if mask.window is None else min(mask.window, longest)

        self.queries = self._blocks(sizes.queries)
        first, length = self.queries.number * sizes.queries, self._lengths[self.queries.strand]
        end = xp.where(first < mask.context, length, xp.minimum(first + sizes.queries, length))
        self.low = xp.where(first - self._window < mask.context, 0, first - self._window) // sizes.keys
        self.high = self._blocks_up_to(end, sizes.keys)

    def query_tiles(self, firsts: list[int], slots: _Array) -> tuple[Tensor, list[range]]:
        xp, (strand, number, _) = self.xp, self._blocks(2 * self.sizes.queries)
        upper, first = self.queries.strand_starts[strand] + 2 * number, number * (2 * self.sizes.queries)
        has_lower = first + self.sizes.queries < self._lengths[strand]
        lower = upper + has_lower
        low, high, lower_low = self.low[upper], self.high[upper], self.low[lower]
        lower_high = xp.where(has_lower, self.high[lower], lower_low)
        columns = [first, low, high, slots[upper], lower_low, lower_high, slots[lower]]
        return self._ordered(strand, columns, xp.maximum(high, lower_high) - low, firsts)

    def key_tiles(self, firsts: list[int]) -> tuple[Tensor, list[range]]:
        xp, (queries, keys) = self.xp, self.sizes
        strand, number, _ = self._blocks(keys)
        first = number * keys
        end = xp.minimum((first + keys).clip(min=self._context) + self._window, self._lengths[strand])
        low, high = first // queries, self._blocks_up_to(end, queries)
        lead = low.clip(max=-(-self._context // queries))
        columns = [first, lead, low, high, self.queries.strand_starts[strand]]
        return self._ordered(strand, columns, lead + high - low, firsts)

    @abstractmethod
    def _blocks(self, size: int) -> _Blocks: ...

    @abstractmethod
    def _ordered(
        self, strand: _Array, columns: list[_Array], work: _Array, firsts: list[int]
    ) -> tuple[Tensor, list[range]]:
        """Strand by strand, so that what they stream stays in L2. A round's last tiles go by work, to end together."""

    def _blocks_up_to(self, end: _Array, size: int) -> _Array:
        """At least one, for a spare tile."""
        return (end.clip(min=1) + (size - 1)) // size

    def _is_tail(self, work: _Array) -> _Array:
        return work.sum() - work.cumsum(0) + work <= _TAIL_WAVES * multiprocessors(self._device) * work.max()


class _HostStrands(_Strands):
    xp = np

    def __init__(self, mask: JaggedMask, heads: int, sizes: BlockSizes) -> None:
        lengths = np.array(mask.lengths, np.int64)
        longest_first = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        sequence, head = np.repeat(longest_first, heads), np.tile(np.arange(heads), len(longest_first))
        places = [(np.cumsum(lengths) - lengths)[sequence], lengths[sequence], sequence, head]
        super().__init__(mask, sizes, places, int(lengths.max()))

    @classmethod
    def plan(cls, mask: JaggedMask, heads: int, sizes: BlockSizes, most_slots: int) -> BackwardPlan:
        """A round is as many strands as fit."""
        strands = cls(mask, heads, sizes)
        pairs = strands.high - strands.low
        before = np.cumsum(pairs) - pairs
        bounds = np.append(before[strands.queries.strand_starts], pairs.sum())
        firsts = [0]
        while firsts[-1] < strands.count:
            fitting = np.searchsorted(bounds, bounds[firsts[-1]] + most_slots, side="right") - 1
            firsts.append(max(int(fitting), firsts[-1] + 1))
        round_starts = np.repeat(bounds[firsts[:-1]], np.diff(firsts))
        slots = before - round_starts[strands.queries.strand] - strands.low
        by_keys, key_rounds = strands.key_tiles(firsts)
        by_queries, query_rounds = strands.query_tiles(firsts, slots)
        rounds = list(map(Round, key_rounds, query_rounds))
        return BackwardPlan(by_keys, by_queries, strands._upload(slots), int(np.diff(bounds[firsts]).max()), rounds)

    def _blocks(self, size: int) -> _Blocks:
        counts = -(-self._lengths // size)
        strand, starts = np.repeat(np.arange(len(counts)), counts), np.cumsum(counts) - counts
        return _Blocks(strand, np.arange(len(strand)) - starts[strand], starts)

    def _ordered(
        self, strand: _Array, columns: list[_Array], work: _Array, firsts: list[int]
    ) -> tuple[Tensor, list[range]]:
        bounds, turn = list(pairwise(np.searchsorted(strand, firsts).tolist())), strand.copy()
        for start, stop in bounds:
            turn[start:stop][self._is_tail(work[start:stop])] = strand[stop - 1]
        order = np.argsort((turn << 32) - work, kind="stable")
        rows = np.array([*self._places.take(strand, axis=1), *columns], np.int32).take(order, axis=1).T
        return self._upload(rows), [range(*each) for each in bounds]

    def _upload(self, table: np.ndarray) -> Tensor:
        return to_device(np.ascontiguousarray(table, np.int32), self._device)


class _DeviceStrands(_Strands):
    """They make one round. The last strand is empty, and has the spare blocks."""

    xp = torch

    def __init__(self, mask: PaddedMask, heads: int, sizes: BlockSizes) -> None:
        self._mask, self._heads = mask, heads
        lengths, longest_first = F.pad(mask.offsets.diff(), (0, 1)).sort(descending=True, stable=True)
        strand = torch.arange((len(lengths) - 1) * heads + 1, device=lengths.device)
        rank = strand // heads
        sequence = longest_first.clamp(max=len(lengths) - 2)[rank]
        super().__init__(mask, sizes, [mask.offsets[sequence], lengths[rank], sequence, strand % heads], mask.longest)

    @classmethod
    def plan(cls, mask: PaddedMask, heads: int, sizes: BlockSizes, most_slots: int) -> BackwardPlan:
        """A round is as many heads as fit, whatever the lengths. All rounds have the same tiles, but for the head."""
        for_a_head = _most_pairs(mask, sizes)
        together = max((n for n in range(1, heads + 1) if heads % n == 0 and n * for_a_head < most_slots), default=1)
        strands = cls(mask, together, sizes)
        pairs = (strands.high - strands.low) * strands._is_real(strands.queries.strand)
        slots = pairs.cumsum(0) - pairs - strands.low  # The spare blocks share the one slot after the others'.
        keys, queries = strands.key_tiles([])[0], strands.query_tiles([], slots)[0]
        first_heads = torch.arange(0, heads, together, device=slots.device, dtype=torch.int32)[:, None]
        tables = [table.repeat(len(first_heads), 1, 1) for table in (keys, queries)]
        for table in tables:
            table[:, :, 3].add_(first_heads)
        rounds = [
            Round(range(n * len(keys), (n + 1) * len(keys)), range(n * len(queries), (n + 1) * len(queries)))
            for n in range(len(first_heads))
        ]
        by_keys, by_queries = (table.flatten(0, 1) for table in tables)
        return BackwardPlan(by_keys, by_queries, slots.int(), together * for_a_head + 1, rounds)

    def _blocks(self, size: int) -> _Blocks:
        counts = (self._lengths + (size - 1)) // size
        strand, number = enumerate_jagged(counts, self._heads * _most_blocks(self._mask, size) + 1)
        return _Blocks(strand, number * self._is_real(strand), counts.cumsum(0) - counts)

    def _ordered(
        self, strand: _Array, columns: list[_Array], work: _Array, firsts: list[int]
    ) -> tuple[Tensor, list[range]]:
        work = work * self._is_real(strand)
        turn = strand.masked_fill(self._is_tail(work), self.count)
        rows = torch.stack([*self._places[:, strand], *columns], dim=1)
        return rows.index_select(0, (turn * 2**32 - work).argsort(stable=True)).int(), [range(len(rows))]

    def _is_real(self, strand: Tensor) -> Tensor:
        return strand < self.count - 1


def _most_blocks(mask: PaddedMask, size: int) -> int:
    """That one head can have."""
    sequences = len(mask.targets)
    return min(mask.tokens // size + sequences, sequences * -(-mask.longest // size))


def _most_pairs(mask: PaddedMask, sizes: BlockSizes) -> int:
    """Of blocks, that one head can visit."""
    queries, keys = sizes
    # On average, a block of queries sees half of its sequence. Those with contextual tokens see all of it.
    seen = (mask.longest + 2 * queries) // 2
    if mask.window is not None:
        seen = min(seen, mask.window + mask.context + queries)
    return _most_blocks(mask, queries) * (seen // keys + 2) + -(-mask.context // queries) * _most_blocks(mask, keys)
