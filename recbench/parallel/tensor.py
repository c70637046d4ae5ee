"""Tensor parallelism: leaves an HSTU layer some of its heads, and gives its ops the exchanges with the other ranks.

Each exchange's backward pass is its adjoint. So where a group repeats the activations, each rank has a part of their
gradient, and the parts add up when DDP averages the weights' gradients over all ranks.
"""

from typing import NamedTuple

from torch import Tensor, nn

from recbench.kernels.layer import Exchange
from recbench.models.hstu_layer import HSTULayer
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
    for name, cut in CUTS.items():
        whole, (owner, _, attribute) = layer.get_parameter(name), name.partition(".")
        part = cut.shard(whole.detach(), host_group).clone().to(whole.device)
        layer.get_submodule(owner).register_parameter(attribute, nn.Parameter(part))
    layer.heads //= group.size
    layer.exchange = _SequenceExchange(group) if sequence else _HeadExchange(group)


class _HeadExchange(Exchange):
    """Between the layers, every rank holds all the rows."""

    def __init__(self, group: Group) -> None:
        self._group, self.ranks = group, group.size

    def reduce(self, product: Tensor) -> Tensor:
        return exchanged(product, self._group.all_reduce, self.reduce_adjoint)

    def reduce_adjoint(self, gradient: Tensor) -> Tensor:
        return self._group.all_reduce(gradient)

    def average(self, means: Tensor) -> Tensor:
        return self._group.start_all_reduce(means)().div_(self.ranks)


class _SequenceExchange(_HeadExchange):
    """Between the layers, each rank holds its own share of the rows."""

    def gather(self, normed: Tensor) -> Tensor:
        return exchanged(normed, self._group.all_gather, self.gather_adjoint)

    def gather_adjoint(self, gradient: Tensor) -> Tensor:
        return self._group.reduce_scatter(gradient)

    def reduce(self, product: Tensor) -> Tensor:
        return exchanged(product, self._group.reduce_scatter, self.reduce_adjoint)

    def reduce_adjoint(self, gradient: Tensor) -> Tensor:
        return self._group.all_gather(gradient)
