"""What training asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from recbench.data.distinct import Groups
from recbench.errors import UsageError


class Output(NamedTuple):
    loss_sum: Tensor
    loss_terms: int | Tensor
    """How many terms that sum has. Training divides by their number over all ranks."""
    logits: Tensor | None = None
    labels: Tensor | None = None
    """[predictions, tasks], from which validation computes AUC and normalised entropy."""


class Work(NamedTuple):
    """The useful work of training on one batch. Padding does not count."""

    samples: int
    flops: float
    tokens: int | None = None


class SampleWork(NamedTuple):
    """The same for each sample of a batch."""

    flops: np.ndarray
    tokens: np.ndarray


class Padded(NamedTuple):
    """A batch in the form that a CUDA graph and torch.compile need."""

    batch: Any
    """What `forward` gets: a dataclass of tensors and constants. Each set of shapes and constants has its own graph."""
    rows: Mapping[str, int]
    """How many rows each feature's embeddings are to have. Zeros follow the real ones."""


class Model(nn.Module, ABC):
    distinct_inputs: Groups = ()
    """Training gives it only the distinct ids of these features of sequences, with the batch's `distinct`."""

    @abstractmethod
    def forward(self, batch: Any, embeddings: Mapping[str, Tensor]) -> Output:
        """`embeddings` holds each feature's rows: one for each id of a sequence, or each bag."""

    @abstractmethod
    def work(self, batch: Any) -> Work:
        """Called in every step, so it must not read device tensors."""

    def sample_work(self, batch: Any) -> SampleWork | None:
        """For the balancer and for `recbench plan`. None if all samples take the same."""
        return None

    def pad(self, batch: Any, room: Callable[[int], int]) -> Padded:
        """Before each step that is compiled or replayed. `room` rounds a number of items up to one of a few sizes.

        By default nothing is padded, which suits batches of one shape or a few.
        """
        return Padded(batch, {})


def common_dim(dims: Mapping[str, int], model: str) -> int:
    """The width that all the given tables share."""
    name_by_dim = {dim: name for name, dim in dims.items()}
    if len(name_by_dim) > 1:
        found = ", ".join(f"{name} has {dim}" for dim, name in name_by_dim.items())
        raise UsageError(f"{model} needs one dim for these tables, but {found}. Change model.tables.")
    return next(iter(name_by_dim))
