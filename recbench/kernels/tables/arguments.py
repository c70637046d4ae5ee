"""What the kernels of tables take and give: first those that turn ids into rows, then those that train rows.

A batch holds the ids of several tables, one table after the other. Its size is known to the host, but the number of
its distinct ids is not. So every array has a lane for each id of the batch, and lanes without work hold a row of -1.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from itertools import accumulate
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

SAMPLES = 32
"""The rows among which a new key picks the one to evict."""
MAP_BYTES_PER_ROW = 36
"""The memory of a `MapState`."""
ADAM_BETAS = 0.9, 0.999
PAST_ALL_ROWS = 2**31 - 1

OptimizerName = Literal["sgd", "rowwise_adagrad", "adagrad", "adam"]


class TableOffsets(NamedTuple):
    """Which of a batch's lanes belong to which table. Those past the last bound are padding."""

    bounds: Tensor
    """[tables + 1]"""
    padded_from: Tensor | None = None
    """[tables]: where each table's ids end, if there is padding between the tables too."""

    @property
    def tables(self) -> int:
        return self.bounds.shape[0] - 1

    @property
    def ends(self) -> Tensor:
        return self.bounds[1:] if self.padded_from is None else self.padded_from


class Distinct(NamedTuple):
    """A batch's ids. Where each first appears, its lane stands for all of its repeats."""

    ids: Tensor
    sightings: Tensor
    """In that lane, how often it appears. 0 in the others."""
    inverse: Tensor
    """For each id, that lane."""


class StaticRows(NamedTuple):
    """Tables in which an id's row is the id divided by `ranks`. Row numbers run on through the tables."""

    first_rows: Tensor
    """[tables + 1]"""
    id_counts: Tensor
    ranks: int
    strayed: Tensor
    """[tables], in host memory: 1 once a batch has had an id that is negative, or not below the table's count."""


class MapState(NamedTuple):
    """A chained hash index over each table's rows. Row numbers run on through the tables."""

    first_rows: np.ndarray
    """[tables + 1]"""
    first_rows_on_device: Tensor
    keys: Tensor
    last_used: Tensor
    born: Tensor
    scores: Tensor
    links: Tensor
    """Each row's successor in its chain, and then each bucket's first row. -1 ends a chain."""
    cursors: Tensor
    """[tables, 2]: the rows in use, which are always the first, and the clock hand, where victims are sought next."""
    overflow: Tensor
    """[tables], in host memory: the distinct keys of a batch that did not fit, else 0."""

    @classmethod
    def empty(cls, capacities: Sequence[int], device: torch.device) -> Self:
        tables, first_rows = len(capacities), [0, *accumulate(capacities)]

        def column(dtype: str, per_row: int = 1) -> Tensor:
            count = per_row * first_rows[-1]
            if device.type == "cpu":  # NumPy asks for huge pages, which random reads need.
                return torch.from_numpy(np.zeros(count, dtype))
            return torch.zeros(count, dtype=getattr(torch, dtype), device=device)

        return cls(
            np.array(first_rows),
            torch.tensor(first_rows, dtype=torch.int32, device=device),
            keys=column("int64"),
            last_used=column("int32"),
            born=column("int32"),
            scores=column("float64"),
            links=column("int32", per_row=3).fill_(-1),
            cursors=torch.zeros((tables, 2), dtype=torch.int32, device=device),
            overflow=torch.zeros(tables, dtype=torch.int32, pin_memory=device.type == "cuda"),
        )

    def buckets(self, table: int) -> range:
        """Their places in `links`."""
        return range(*(len(self.keys) + 2 * self.first_rows[table : table + 2]))


class Cutoffs(NamedTuple):
    """The steps against which a batch judges each row's last use. A CUDA graph has to read them from tensors."""

    step: int | Tensor
    """The number of the batch's step, from 1."""
    protected_from: int | Tensor
    """Rows last used at this step or later are in flight, and cannot be evicted."""
    expired_before: int = 0
    """Rows last used before this step have outlived their time to live."""
    accumulated: bool = False
    """Whether the batch follows others of the same step, whose keys it may well have too."""


class Status(IntEnum):
    SKIPPED = 0
    REPEATED = 1
    """Found, and already counted for this step: a restored run sends again the batch that was prefetched."""
    FOUND = 2
    MISSING = 3
    """Left without a row."""
    RENEWED = 4
    """It had expired, and starts afresh in its old row. From this status on, the row's contents are not the key's."""
    ADDED = 5
    REPLACED = 6


class Assignment(NamedTuple):
    rows: Tensor
    status: Tensor
    evicted: Tensor
    """The key that each row was taken from, or -1."""
    counts: Tensor
    """[tables, 4]: keys asked for, keys inserted, keys evicted, and rows in use."""


Rescore = Callable[[Tensor], Tensor]
"""From each lane's score, which is -inf for a new key, to its next one."""


class Layout(NamedTuple):
    """A row is one record of 4-byte words: its weights, then its optimizer state. So one transfer moves both."""

    dim: int
    dtype: torch.dtype
    optimizer: OptimizerName

    @property
    def weight_bytes(self) -> int:
        return self.dim * self.dtype.itemsize

    @property
    def weight_words(self) -> int:
        return _round_up(self.weight_bytes // 4, 4)

    @property
    def state_words(self) -> int:
        return {"sgd": 0, "rowwise_adagrad": 1, "adagrad": self.dim, "adam": 2 * self.dim}[self.optimizer]

    @property
    def words(self) -> int:
        return _round_up(self.weight_words + self.state_words, 8)  # Whole 32-byte sectors.

    @property
    def row_bytes(self) -> int:
        return 4 * self.words

    def without_state(self) -> "Layout":
        return self._replace(optimizer="sgd")


class Rows:
    """Records, in device memory or in host memory that the device can address."""

    def __init__(self, layout: Layout, records: Tensor) -> None:
        self.layout = layout
        self.records = records
        self.weights = records.view(layout.dtype)[:, : layout.dim]
        self.state = records[:, layout.weight_words : layout.weight_words + layout.state_words]

    @classmethod
    def empty(cls, layout: Layout, count: int, device: torch.device) -> "Rows":
        return cls(layout, torch.empty((count, layout.words), dtype=torch.float32, device=device))


class FirstValues(NamedTuple):
    """With an id, all that its new row depends on."""

    salts: Tensor
    init_ranges: Tensor
    """Both are [tables]."""
    first_column: int = 0
    center: float = 0.0
    """The values lie within their range of this."""


class Bags(NamedTuple):
    """How a batch's ids are pooled."""

    offsets: Tensor
    """[tables × samples + 1]"""
    tables: int
    weights: Tensor | None = None

    @property
    def samples(self) -> int:
        return (len(self.offsets) - 1) // self.tables


class Groups(NamedTuple):
    """A batch's ids, sorted by their rows. Each is a term of its row's gradient. Those without a row come first."""

    rows: Tensor
    """The distinct rows, ascending, and then `PAST_ALL_ROWS`."""
    size: Tensor
    """[1]: how many they are."""
    starts: Tensor
    """The terms of `rows[i]` are those from `starts[i]` to `starts[i + 1]`."""
    term_rows: Tensor
    places: Tensor
    """Each term's place in the batch."""
    sources: Tensor
    """Each term's vector in the lookup's result: its bag, or its place."""
    factors: Tensor | None


class Staged(NamedTuple):
    """A nearer copy of the weights that a batch reads, and each id's slot in it."""

    source: Rows
    slots: Tensor


class UpdateRule(NamedTuple):
    """FBGEMM's rules. Adam's bias correction goes by the table's step, not by the row's own."""

    name: OptimizerName
    lr: float
    eps: float
    step: int
    on_device: Tensor | None = None
    """For a CUDA graph: the rate and the two bias corrections, which count in place of `lr` and `step`."""

    @property
    def rates(self) -> Sequence[float]:
        """The learning rate, and Adam's bias corrections of the mean and the square."""
        if self.on_device is not None:
            return self.on_device.tolist()
        return self.lr, 1 - ADAM_BETAS[0] ** self.step, 1 - ADAM_BETAS[1] ** self.step


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
