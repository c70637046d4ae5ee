"""Gradient accumulation in a row store: it holds each batch's gradient back, and updates every row once with their sum.

To a store, the batches of one optimizer step are one step. They stamp their rows with the same number, so none of
them evicts another's, from the table or from its cache. A held gradient can therefore name its rows by their places.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from recbench.kernels.tables import TableKernels
from recbench.kernels.tables.arguments import Gradient, Rows, TableOffsets, UpdateRule


class _Held(NamedTuple):
    rows: Tensor
    """For each id of the batch."""
    values: Tensor
    bag_of: Tensor | None
    weights: Tensor | None


class HeldGradients:
    def __init__(self, kernels: TableKernels) -> None:
        self._kernels = kernels
        self._batches: list[_Held] = []

    def add(self, target: Rows, rows: Tensor, gradient: Gradient) -> None:
        """In place of the kernels' `update`."""
        self._target = target
        self._batches.append(_Held(rows[gradient.distinct.inverse], gradient.values, gradient.bag_of, gradient.weights))

    def apply(self, scale: Tensor, rule: UpdateRule) -> None:
        """Joins the batches into one, whose ids are the rows' numbers, and updates with its gradient times `scale`."""
        if not self._batches:
            return
        (rows, values, bag_of, weights), self._batches = zip(*self._batches, strict=True), []
        keys = torch.cat(rows).long()
        bounds = torch.arange(2, dtype=torch.int32, device=keys.device) * len(keys)  # A copy from the host would wait.
        distinct = self._kernels.deduplicate(keys, TableOffsets([len(keys)], bounds))
        gradient = Gradient(torch.cat(values).mul_(scale), distinct)
        if bag_of[0] is not None:
            firsts = accumulate(map(len, values[:-1]), initial=0)
            gradient = gradient._replace(bag_of=torch.cat([*map(torch.add, bag_of, firsts)]))
        if weights[0] is not None:
            gradient = gradient._replace(weights=torch.cat(weights))
        self._kernels.update(self._target, torch.where(distinct.sightings > 0, distinct.ids, -1).int(), gradient, rule)
