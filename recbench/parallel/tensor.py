"""Tensor parallelism: swaps parts of an HSTU layer for ones that hold some of its heads.

Each exchange's backward pass is its adjoint. So where a group repeats the activations, each rank has a part of their
gradient, and the parts add up when DDP averages the weights' gradients over all ranks.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recbench.models.hstu import HSTULayer
from recbench.parallel.group import Group, exchanged


class Cut(NamedTuple):
    """How a weight is split by heads."""

    dim: int
    parts: int = 1
    """The equal parts along that dimension, each of which has all the heads."""

    def shard(self, whole: Tensor, group: Group) -> Tensor:
        return group.shard(whole.unflatten(self.dim, (self.parts, -1)), self.dim + 1).flatten(self.dim, self.dim + 1)

    def unshard(self, part: Tensor, group: Group) -> Tensor:
        return group.unshard(part.unflatten(self.dim, (self.parts, -1)), self.dim + 1).flatten(self.dim, self.dim + 1)


CUTS = {
    "uvqk.weight": Cut(0, parts=4),
    "uvqk.bias": Cut(0, parts=4),
    "attention_norm.weight": Cut(0),
    "attention_norm.bias": Cut(0),
    "output.weight": Cut(1),
}


def split_heads(layer: HSTULayer, group: Group, host_group: Group, sequence: bool) -> None:
    weights = {
        name: nn.Parameter(cut.shard(layer.get_parameter(name).detach(), host_group).clone().to(layer.uvqk.bias.device))
        for name, cut in CUTS.items()
    }
    replacements = {
        "uvqk": _ColumnLinear(group, sequence),
        "attention_norm": _NormAcrossRanks(group, layer.attention_norm.eps),
        "output": _RowLinear(group, sequence),
    }
    for name, weight in weights.items():
        owner, _, attribute = name.partition(".")
        replacements[owner].register_parameter(attribute, weight)
    for name, replacement in replacements.items():
        layer.add_module(name, replacement)
    layer.heads //= group.size


class _ColumnLinear(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, group: Group, sequence: bool) -> None:
        super().__init__()
        self._group, self._sequence = group, sequence

    def forward(self, x: Tensor) -> Tensor:
        if self._sequence:
            x = exchanged(x, self._group.all_gather, self._group.reduce_scatter)
        return F.linear(x, self.weight, self.bias)


class _RowLinear(nn.Module):
    weight: Tensor

    def __init__(self, group: Group, sequence: bool) -> None:
        super().__init__()
        self._exchanges = (group.reduce_scatter, group.all_gather) if sequence else (group.all_reduce,) * 2

    def forward(self, x: Tensor) -> Tensor:
        return exchanged(F.linear(x, self.weight), *self._exchanges)


class _NormAcrossRanks(nn.Module):
    """The norm spans all heads. Exchanging two sums for each token saves gathering them."""

    weight: Tensor
    bias: Tensor

    def __init__(self, group: Group, eps: float) -> None:
        super().__init__()
        self._group, self._eps = group, eps

    def forward(self, x: Tensor) -> Tensor:
        return _Norm.apply(x, self.weight, self.bias, self._group, self._eps)


class _Norm(torch.autograd.Function):
    """By hand, as autograd would keep several float32 copies of the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, group: Group, eps: float) -> Tensor:
        wide = x.to(weight.dtype)
        mean, mean_square = _means(group, wide, wide.square())
        inverse_deviation = ((mean_square - mean.square()).clamp_(min=0) + eps).rsqrt_()
        ctx.save_for_backward(x, weight, mean, inverse_deviation)
        ctx.group = group
        return (wide - mean).mul_(inverse_deviation).mul_(weight).add_(bias).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_deviation = ctx.saved_tensors
        normed, d_normed = (x - mean).mul_(inverse_deviation), d_out * weight
        shift, stretch = _means(ctx.group, d_normed, d_normed * normed)
        d_weight, d_bias = (d_out * normed).sum(dim=0), d_out.sum(dim=0, dtype=weight.dtype)
        dx = d_normed.sub_(shift).addcmul_(normed, stretch, value=-1).mul_(inverse_deviation)
        return dx.to(x.dtype), d_weight, d_bias, None, None


def _means(group: Group, *values: Tensor) -> tuple[Tensor, ...]:
    """Each token's, over all ranks' columns: [tokens, 1]."""
    own = torch.stack([each.mean(dim=1, keepdim=True) for each in values])
    return (group.start_all_reduce(own)() / group.size).unbind()
