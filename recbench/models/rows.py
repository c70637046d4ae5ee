"""Two operations on rows whose plain forms cost a few percent of HSTU's step."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_LEAST_NORM = 1e-6


def unit_rows(x: Tensor) -> Tensor:
    """`F.normalize`, through the one fused kernel that torch has for it, and in x's own dtype."""
    width = x.shape[1]
    with torch.autocast(x.device.type, enabled=False):
        return F.rms_norm(x, (width,), eps=_LEAST_NORM**2 / width) * width**-0.5


def distinct_rows(x: Tensor, indices: Tensor) -> Tensor:
    """`index_select` for indices that never repeat, so that its gradient needs no atomic additions."""
    return _DistinctRows.apply(x, indices)


class _DistinctRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, indices: Tensor) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.shape = x.shape
        return x.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.new_zeros(ctx.shape).index_copy_(0, ctx.saved_tensors[0], gradient), None
