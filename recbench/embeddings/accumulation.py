"""Gradient accumulation in a row store: it holds each batch's gradient back, and updates every row once with their sum.

To a store, the batches of one optimizer step are one step. They stamp their rows with the same number, so none of
them evicts another's, from the table or from its cache. A held gradient can therefore name its rows by their places.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from recbench.kernels.tables import TableKernels
from recbench.kernels.tables.arguments import Groups, Rows, UpdateRule


class _Held(NamedTuple):
    values: Tensor
    """[ids or bags, dim]"""
    rows: Tensor
    sources: Tensor
    factors: Tensor | None


class HeldGradients:
    def __init__(self, kernels: TableKernels) -> None:
        self._kernels = kernels
        self._batches: list[_Held] = []

    def add(self, target: Rows, groups: Groups, gradient: Tensor) -> None:
        """In place of the kernels' `update`."""
        self._target, values = target, gradient.reshape(-1, target.layout.dim)
        self._batches.append(_Held(values, groups.term_rows, groups.sources, groups.factors))

    def apply(self, scale: Tensor, rule: UpdateRule) -> None:
        """Joins the batches' terms, and updates with their gradient times `scale`."""
        if not self._batches:
            return
        (values, rows, sources, factors), self._batches = zip(*self._batches, strict=True), []
        firsts = accumulate(map(len, values[:-1]), initial=0)
        weights = None if factors[0] is None else torch.cat(factors)
        groups = self._kernels.group(torch.cat(rows), torch.cat([*map(torch.add, sources, firsts)]), weights)
        self._kernels.update(self._target, groups, torch.cat(values).float().mul_(scale), rule)
