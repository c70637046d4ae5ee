"""Numbers ids from 0, as they first appear."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbench.data.files import values

_BUCKETS = 64  # Then the hash table of each stays in the processor's cache, which is several times as fast.
_FEWEST_IDS_NUMBERED_AT_ONCE = 2**18
_UNNUMBERED = -1


class Numbering:
    """Numbers a stream of ids from 0, as they first appear, and holds little more than the distinct ones."""

    def __init__(self, write: Callable[[np.ndarray], object]) -> None:
        """`write` gets the numbers in order, in blocks of any size."""
        self._write = write
        self._buckets = [_Bucket() for _ in range(_BUCKETS)]
        self._distinct = self._waiting = 0
        self._is_text = False

    def add(self, ids: pa.Array) -> None:
        """Takes what `values.ids` gives. Integers are quicker to number, so they stay such until there is text."""
        if values.is_text(ids) and not self._is_text:
            self._turn_to_text()
        ids = values.as_text(ids) if self._is_text else ids
        buckets = _spread(ids) if self._is_text else np.zeros(len(ids), np.uint8)
        order = np.argsort(buckets, kind="stable")
        grouped, rows = ids.take(order), order + self._waiting
        counts = np.bincount(buckets)
        for bucket, count, end in zip(self._buckets, counts.tolist(), counts.cumsum().tolist(), strict=False):
            if count:
                bucket.ids.append(grouped.slice(end - count, count))
                bucket.rows.append(rows[end - count : end])
        self._waiting += len(ids)
        # Each round hashes the known ids again. Waiting for twice as many new ones keeps the whole linear.
        if self._waiting >= max(_FEWEST_IDS_NUMBERED_AT_ONCE, 2 * self._distinct):
            self.flush()

    def flush(self) -> int:
        """Writes the numbers of the ids that wait, and returns how many distinct ids there have been."""
        slots, starts = np.empty(self._waiting, np.int32), [0]
        for bucket in self._buckets:
            if bucket.rows:
                rows, indices = bucket.encode()
                slots[rows] = starts[-1] + indices
            starts.append(starts[-1] + len(bucket.numbers))
        numbers = np.concatenate([bucket.numbers for bucket in self._buckets])
        new = np.asarray(pc.unique(slots[numbers[slots] == _UNNUMBERED]))  # In order of appearance.
        numbers[new] = self._distinct + np.arange(len(new))
        for bucket, own in zip(self._buckets, np.split(numbers, starts[1:-1]), strict=True):
            bucket.numbers = own
        self._write(numbers[slots])
        self._distinct, self._waiting = len(numbers), 0
        return self._distinct

    def vocabulary(self) -> pa.Array:
        """Flushes, and returns each number's id as large_string. A missing id is empty."""
        places = np.empty(self.flush(), np.int64)
        places[np.concatenate([bucket.numbers for bucket in self._buckets])] = np.arange(len(places))
        texts = [values.as_text(ids).cast(pa.large_string()) for bucket in self._buckets for ids in bucket.ids]
        return pa.chunked_array(texts, pa.large_string()).take(places).combine_chunks()

    def _turn_to_text(self) -> None:
        self._is_text = True
        if self._distinct or self._waiting:
            again = Numbering(lambda numbers: None)
            again.add(self.vocabulary().cast(pa.string()))
            again.flush()
            self._buckets = again._buckets


@dataclass
class _Bucket:
    ids: list[pa.Array] = field(default_factory=list)
    """The distinct ones so far, and then those that wait."""
    numbers: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    """Of the distinct ids."""
    rows: list[np.ndarray] = field(default_factory=list)
    """Of those that wait."""

    def encode(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows that waited, and each one's index into `numbers`."""
        encoded = pa.chunked_array(self.ids).dictionary_encode(null_encoding="encode")
        distinct, known = encoded.chunks[-1].dictionary, len(self.numbers)
        rows, indices = np.concatenate(self.rows), np.concatenate([chunk.indices for chunk in encoded.chunks])
        self.numbers = np.pad(self.numbers, (0, len(distinct) - known), constant_values=_UNNUMBERED)
        self.ids, self.rows = [distinct], []
        return rows, indices[known:]


def _spread(ids: pa.Array) -> np.ndarray:
    """A bucket for each id, from a few of its bytes. An uneven spread costs only time."""
    offsets = np.frombuffer(ids.buffers()[1], np.int32)[ids.offset : ids.offset + len(ids) + 1]
    starts, ends = offsets[:-1], offsets[1:]
    mixed = np.zeros(len(ids), np.uint8)
    if ends[-1] > starts[0]:
        data = np.frombuffer(ids.buffers()[2], np.uint8)
        for positions in (starts, starts + (ends - starts) // 2, np.maximum(starts, ends - 2), ends - 1):
            mixed = mixed * np.uint8(11) + data.take(positions, mode="clip")
    return np.where(ends > starts, mixed % _BUCKETS, 0)
