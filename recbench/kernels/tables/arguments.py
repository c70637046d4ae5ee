"""What the kernels of tables take and give: first those that turn ids into rows, then those that train rows.

A batch holds the ids of several tables, one table after the other. Its size is known to the host, but the number of
its distinct ids is not. So every array has a lane for each id of the batch, and lanes without work hold a row of -1.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

SAMPLES = 32
"""The rows among which a new key picks the one to evict."""
MAP_BYTES_PER_ROW = 36
"""The memory of a `MapState`."""
ADAM_BETAS = 0.9, 0.999

OptimizerName = Literal["sgd", "rowwise_adagrad", "adagrad", "adam"]


class TableOffsets(NamedTuple):
    """Which of a batch's lanes belong to which table."""

    sizes: list[int]
    bounds: Tensor
    """[tables + 1], on the device: the sizes, accumulated."""


class Segments(NamedTuple):
    """For each distinct id, its places in the batch are `order[starts:ends]`."""

    order: Tensor
    starts: Tensor
    ends: Tensor


class Distinct(NamedTuple):
    ids: Tensor
    """Each table's distinct ids, by first appearance, and then padding."""
    sightings: Tensor
    """How often each appears. 0 in the padding."""
    inverse: Tensor
    """For each id of the batch, its lane in `ids`."""
    segments: Segments | None = None


class MapState(NamedTuple):
    """A chained hash index over `capacity` rows for each table. Row numbers run on through the tables."""

    capacity: int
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
    def empty(cls, tables: int, capacity: int, device: torch.device) -> Self:
        def column(dtype: str, per_row: int = 1) -> Tensor:
            count = per_row * tables * capacity
            if device.type == "cpu":  # NumPy asks for huge pages, which random reads need.
                return torch.from_numpy(np.zeros(count, dtype))
            return torch.zeros(count, dtype=getattr(torch, dtype), device=device)

        return cls(
            capacity,
            keys=column("int64"),
            last_used=column("int32"),
            born=column("int32"),
            scores=column("float64"),
            links=column("int32", per_row=3).fill_(-1),
            cursors=torch.zeros((tables, 2), dtype=torch.int32, device=device),
            overflow=torch.zeros(tables, dtype=torch.int32, pin_memory=device.type == "cuda"),
        )

    @property
    def buckets(self) -> int:
        return 2 * self.capacity

    def first_bucket(self, table: int) -> int:
        return len(self.keys) + table * self.buckets


class Cutoffs(NamedTuple):
    """The steps against which a batch judges each row's last use."""

    step: int
    """The number of the batch's step, from 1."""
    protected_from: int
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
    def weight_words(self) -> int:
        return _round_up(self.dim * self.dtype.itemsize // 4, 4)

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
    """[tables]"""
    init_range: float
    first_column: int = 0
    center: float = 0.0
    """The values lie within `init_range` of this."""


class Bags(NamedTuple):
    """How a batch's ids are pooled."""

    offsets: Tensor
    """[tables × samples + 1]"""
    tables: int
    weights: Tensor | None = None

    @property
    def samples(self) -> int:
        return (len(self.offsets) - 1) // self.tables


class Gradient(NamedTuple):
    """The gradient of a lookup's result, and which id each part of it belongs to."""

    values: Tensor
    """[ids or bags, dim]"""
    distinct: Distinct
    bag_of: Tensor | None = None
    """For each id of a pooled batch, its row in `values`."""
    weights: Tensor | None = None


class UpdateRule(NamedTuple):
    """FBGEMM's rules. Adam's bias correction goes by the table's step, not by the row's own."""

    name: OptimizerName
    lr: float
    eps: float
    step: int

    @property
    def bias_corrections(self) -> tuple[float, float]:
        return 1 - ADAM_BETAS[0] ** self.step, 1 - ADAM_BETAS[1] ** self.step


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
