"""Lists a batch's tiles of work on the host, from the sequences' lengths: one row for each program to run.

A strand is one head of one sequence, cut into blocks of queries and blocks of keys. A pair of blocks is visited if
some query in it may see some key. No program is launched for a tile that is not there, and long tiles start first.
Each row starts with the fields of `tiles.Place`.
"""

from typing import NamedTuple

import numpy as np

from recbench.kernels.mask import JaggedMask

WORKSPACE_BYTES = 2**30
"""For the score gradients of one round. Four times as much is no faster."""
_TAIL_WAVES = 1.5


class BlockSizes(NamedTuple):
    queries: int
    keys: int


class Round(NamedTuple):
    """The tiles of some strands, whose score gradients are in memory together."""

    key_tiles: slice
    query_tiles: slice


class BackwardSchedule(NamedTuple):
    key_tiles: np.ndarray
    query_tiles: np.ndarray
    slots: np.ndarray
    """For each block of queries: plus a block of keys, the slot of that pair's score gradients."""
    slot_count: int
    rounds: list[Round]


class _Blocks(NamedTuple):
    strand: np.ndarray
    number: np.ndarray
    """Within its strand."""
    strand_starts: np.ndarray

    @classmethod
    def of(cls, lengths: np.ndarray, size: int) -> "_Blocks":
        counts = -(-lengths // size)
        strand, starts = np.repeat(np.arange(len(counts)), counts), np.cumsum(counts) - counts
        return cls(strand, np.arange(len(strand)) - starts[strand], starts)


class Strands:
    def __init__(self, mask: JaggedMask, heads: int, sizes: BlockSizes, processors: int) -> None:
        lengths = np.array(mask.lengths, np.int64)
        longest_first = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        sequence, head = np.repeat(longest_first, heads), np.tile(np.arange(heads), len(longest_first))
        self._lengths = lengths[sequence]
        self._places = np.stack([(np.cumsum(lengths) - lengths)[sequence], self._lengths, sequence, head])
        self._mask, self._sizes, self._processors = mask, sizes, processors

        self._queries = _Blocks.of(self._lengths, sizes.queries)
        first, length = self._queries.number * sizes.queries, self._lengths[self._queries.strand]
        earliest = np.zeros_like(first) if mask.window is None else first - mask.window
        end = np.where(first < mask.context, length, np.minimum(first + sizes.queries, length))
        # Each block of queries visits the blocks of keys in [low, high).
        self._low = np.where(earliest < mask.context, 0, earliest) // sizes.keys
        self._high = -(-end // sizes.keys)

    def forward(self) -> np.ndarray:
        one_round = np.zeros(len(self._lengths), np.int64)
        return self._query_tiles(one_round, np.zeros_like(self._low))[0]

    def backward(self, slot_limit: int) -> BackwardSchedule:
        """A round has at most `slot_limit` pairs of blocks, unless one strand alone has more."""
        pairs = self._high - self._low
        before = np.cumsum(pairs) - pairs
        bounds = np.append(before[self._queries.strand_starts], pairs.sum())
        firsts = [0]  # Each round's first strand, and the end.
        while firsts[-1] < len(self._lengths):
            fitting = np.searchsorted(bounds, bounds[firsts[-1]] + slot_limit, side="right") - 1
            firsts.append(max(int(fitting), firsts[-1] + 1))
        round_of = np.repeat(np.arange(len(firsts) - 1), np.diff(firsts))
        slots = before - bounds[firsts][round_of[self._queries.strand]] - self._low
        (key_tiles, key_rounds), (query_tiles, query_rounds) = (
            self._key_tiles(round_of),
            self._query_tiles(round_of, slots),
        )
        rounds = list(map(Round, key_rounds, query_rounds))
        return BackwardSchedule(key_tiles, query_tiles, slots, int(np.diff(bounds[firsts]).max()), rounds)

    def _query_tiles(self, round_of: np.ndarray, slots: np.ndarray) -> tuple[np.ndarray, list[slice]]:
        """A tile is two blocks of queries. After its place come `low`, `high` and `slots` for each."""
        strand, number, _ = self._queries
        upper = np.flatnonzero(number % 2 == 0)
        has_lower = (number[upper] + 1) * self._sizes.queries < self._lengths[strand[upper]]
        lower = upper + has_lower
        lower_high = np.where(has_lower, self._high[lower], self._low[lower])
        columns = [self._low[upper], self._high[upper], slots[upper], self._low[lower], lower_high, slots[lower]]
        work = np.maximum(self._high[upper], lower_high) - self._low[upper]
        return self._ordered(strand[upper], [number[upper] * self._sizes.queries, *columns], work, round_of)

    def _key_tiles(self, round_of: np.ndarray) -> tuple[np.ndarray, list[slice]]:
        """A tile is a block of keys, which visits the blocks of queries in [0, lead) and [low, high).

        After its place come those three, and where its strand starts in `slots`.
        """
        context, window, (queries, keys) = self._mask.context, self._mask.window, self._sizes
        strand, number, _ = _Blocks.of(self._lengths, keys)
        first, end = number * keys, self._lengths[strand]
        if window is not None:
            end = np.minimum(np.maximum(first + keys, context) + window, end)
        low, high = first // queries, -(-end // queries)
        lead = np.minimum(-(-context // queries), low)
        columns = [first, lead, low, high, self._queries.strand_starts[strand]]
        return self._ordered(strand, columns, lead + high - low, round_of)

    def _ordered(
        self, strand: np.ndarray, columns: list[np.ndarray], work: np.ndarray, round_of: np.ndarray
    ) -> tuple[np.ndarray, list[slice]]:
        """Strand by strand, so that what they stream stays in L2. A round's last tiles go by work, to end together."""
        bounds = np.searchsorted(round_of[strand], np.arange(round_of[-1] + 2)).tolist()
        rounds = list(map(slice, bounds, bounds[1:]))
        turn = strand.copy()
        for tiles in rounds:
            work_left = np.cumsum(work[tiles][::-1])[::-1]
            is_tail = work_left <= _TAIL_WAVES * self._processors * work[tiles].max()
            turn[tiles][is_tail] = strand[tiles][-1]
        rows = np.concatenate([self._places[:, strand], columns]).T
        return rows[np.lexsort((-work, turn))], rounds
