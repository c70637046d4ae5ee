"""Lists a batch's tiles of attention on the host, from the sequences' lengths: one row for each program to run.

A strand is one head of one sequence, cut into blocks of queries and blocks of keys. A pair of blocks is visited if
some query in it may see some key. No program is launched for a tile that is not there, and long tiles start first.

Every row starts with its place: the sequence's start, length and index, the head, and the tile's first token.
"""

from collections.abc import Callable
from functools import wraps
from itertools import pairwise
from typing import NamedTuple, Self, TypeVar

import numpy as np
from torch import Tensor

from recbench.kernels.devices import multiprocessors, to_device
from recbench.kernels.jagged import JaggedMask

WORKSPACE_BYTES = 2**30
"""For the score gradients of one round. Four times as much is hardly faster."""
WIDEST_WITHOUT_WORKSPACE = 64
"""Up to this head dim, computing the score gradients again is quicker than a trip to memory."""
_TAIL_WAVES = 1.5

_Schedule = TypeVar("_Schedule")


class BlockSizes(NamedTuple):
    queries: int
    keys: int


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


def _kept_with_mask(make: Callable[["_Strands"], _Schedule]) -> Callable[[JaggedMask, int, BlockSizes], _Schedule]:
    """All layers share a mask, so each schedule is made once for a batch."""

    @wraps(make)
    def schedule(mask: JaggedMask, heads: int, sizes: BlockSizes) -> _Schedule:
        if (key := (make, heads, sizes)) not in mask.schedules:
            mask.schedules[key] = make(_Strands(mask, heads, sizes))
        return mask.schedules[key]

    return schedule


@_kept_with_mask
def query_tiles(strands: "_Strands") -> Tensor:
    """A tile is two blocks of queries. For each, its row has the blocks of keys [low, high), and its `slots`."""
    return strands.query_tiles([0, strands.count], np.zeros_like(strands.low))[0]


@_kept_with_mask
def key_tiles(strands: "_Strands") -> Tensor:
    """A tile is a block of keys. Its row has the blocks of queries [0, lead) and [low, high), and where its strand
    starts in `slots`."""
    return strands.key_tiles([0, strands.count])[0]


@_kept_with_mask
def backward_plan(strands: "_Strands") -> BackwardPlan:
    """A round's 16-bit score gradients fit the workspace, unless one strand's alone do not."""
    most_slots, pairs = WORKSPACE_BYTES // (2 * strands.sizes.queries * strands.sizes.keys), strands.high - strands.low
    before = np.cumsum(pairs) - pairs
    bounds = np.append(before[strands.queries.strand_starts], pairs.sum())
    firsts = [0]
    while firsts[-1] < strands.count:
        fitting = np.searchsorted(bounds, bounds[firsts[-1]] + most_slots, side="right") - 1
        firsts.append(max(int(fitting), firsts[-1] + 1))
    round_starts = np.repeat(bounds[firsts[:-1]], np.diff(firsts))
    slots = before - round_starts[strands.queries.strand] - strands.low
    (by_keys, key_rounds), (by_queries, query_rounds) = strands.key_tiles(firsts), strands.query_tiles(firsts, slots)
    rounds = list(map(Round, key_rounds, query_rounds))
    return BackwardPlan(by_keys, by_queries, strands.upload(slots), int(np.diff(bounds[firsts]).max()), rounds)


class _Blocks(NamedTuple):
    strand: np.ndarray
    number: np.ndarray
    """Within its strand."""
    strand_starts: np.ndarray

    @classmethod
    def of(cls, lengths: np.ndarray, size: int) -> Self:
        counts = -(-lengths // size)
        strand, starts = np.repeat(np.arange(len(counts)), counts), np.cumsum(counts) - counts
        return cls(strand, np.arange(len(strand)) - starts[strand], starts)


class _Strands:
    """`firsts` is the first strand of each round, and then their count."""

    def __init__(self, mask: JaggedMask, heads: int, sizes: BlockSizes) -> None:
        lengths = np.array(mask.lengths, np.int64)
        longest_first = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        sequence, head = np.repeat(longest_first, heads), np.tile(np.arange(heads), len(longest_first))
        self.count, self.sizes, self._lengths = len(sequence), sizes, lengths[sequence]
        self._places = np.stack([(np.cumsum(lengths) - lengths)[sequence], self._lengths, sequence, head])
        self._context, self._device = mask.context, mask.offsets.device
        self._window = int(lengths.max()) if mask.window is None else min(mask.window, int(lengths.max()))

        self.queries = _Blocks.of(self._lengths, sizes.queries)
        first, length = self.queries.number * sizes.queries, self._lengths[self.queries.strand]
        end = np.where(first < mask.context, length, np.minimum(first + sizes.queries, length))
        self.low = np.where(first - self._window < mask.context, 0, first - self._window) // sizes.keys
        self.high = -(-end // sizes.keys)

    def query_tiles(self, firsts: list[int], slots: np.ndarray) -> tuple[Tensor, list[range]]:
        strand, number, _ = self.queries
        upper = np.flatnonzero(number % 2 == 0)
        has_lower = (number[upper] + 1) * self.sizes.queries < self._lengths[strand[upper]]
        lower = upper + has_lower
        lower_high = np.where(has_lower, self.high[lower], self.low[lower])
        columns = [self.low[upper], self.high[upper], slots[upper], self.low[lower], lower_high, slots[lower]]
        work = np.maximum(self.high[upper], lower_high) - self.low[upper]
        return self._ordered(strand[upper], [number[upper] * self.sizes.queries, *columns], work, firsts)

    def key_tiles(self, firsts: list[int]) -> tuple[Tensor, list[range]]:
        queries, keys = self.sizes
        strand, number, _ = _Blocks.of(self._lengths, keys)
        first = number * keys
        end = np.minimum(np.maximum(first + keys, self._context) + self._window, self._lengths[strand])
        low, high = first // queries, -(-end // queries)
        lead = np.minimum(-(-self._context // queries), low)
        columns = [first, lead, low, high, self.queries.strand_starts[strand]]
        return self._ordered(strand, columns, lead + high - low, firsts)

    def upload(self, table: np.ndarray) -> Tensor:
        return to_device(np.ascontiguousarray(table, np.int32), self._device)

    def _ordered(
        self, strand: np.ndarray, columns: list[np.ndarray], work: np.ndarray, firsts: list[int]
    ) -> tuple[Tensor, list[range]]:
        """Strand by strand, so that what they stream stays in L2. A round's last tiles go by work, to end together."""
        bounds, turn = list(pairwise(np.searchsorted(strand, firsts).tolist())), strand.copy()
        for start, stop in bounds:
            work_left = np.cumsum(work[start:stop][::-1])[::-1]
            is_tail = work_left <= _TAIL_WAVES * multiprocessors(self._device) * work[start:stop].max()
            turn[start:stop][is_tail] = strand[stop - 1]
        rows = np.concatenate([self._places[:, strand], columns]).T
        return self.upload(rows[np.lexsort((-work, turn))]), [range(*each) for each in bounds]
