"""What the kernels that read, move and train rows take."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from recbench.kernels.tables.ids import Distinct

OptimizerName = Literal["sgd", "rowwise_adagrad", "adam"]
ADAM_BETAS = 0.9, 0.999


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
        return {"sgd": 0, "rowwise_adagrad": 1, "adam": 2 * self.dim}[self.optimizer]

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
