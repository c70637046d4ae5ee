"""Applies tensor and context parallelism to HSTU's layers, and looks after the weights that it splits.

`Parallelism.apply` has a group of ranks run the layers on all their batches together (`SharedLayers`). Under tensor
parallelism it leaves each layer some of its heads (`split_heads`), and under context parallelism it gives it a ring.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from recbench.data.batch import ranges
from recbench.errors import UsageError
from recbench.kernels import JaggedMask
from recbench.kernels.devices import to_device
from recbench.kernels.layer import Exchange
from recbench.models.hstu import Encoder, HSTULayer, HSTULayers, Scored
from recbench.parallel.config import ContextParallel, TensorParallel, divisors
from recbench.parallel.mesh import Mesh, Pending, RankGroup, exchanged
from recbench.parallel.ring import RingAttention


class HeadSplit(NamedTuple):
    """How a weight is split by heads."""

    dim: int
    parts: int = 1
    """The equal parts along that dimension, each of which has all the heads."""

    def shard(self, whole: Tensor, group: RankGroup) -> Tensor:
        return group.shard(whole.unflatten(self.dim, (self.parts, -1)), self.dim + 1).flatten(self.dim, self.dim + 1)

    def unshard(self, part: Tensor, group: RankGroup) -> Tensor:
        return group.unshard(part.unflatten(self.dim, (self.parts, -1)), self.dim + 1).flatten(self.dim, self.dim + 1)


Reshape = Callable[[HeadSplit, Tensor, RankGroup], Tensor]

HEAD_SPLITS = {
    "uvqk.weight": HeadSplit(0, parts=4),
    "uvqk.bias": HeadSplit(0, parts=4),
    "attention_norm.weight": HeadSplit(0),
    "attention_norm.bias": HeadSplit(0),
    "output.weight": HeadSplit(1),
}


def head_splits(layer: HSTULayer) -> dict[str, HeadSplit]:
    return HEAD_SPLITS | ({"output.weight": HeadSplit(1, parts=3)} if layer.meta else {})


@dataclass(frozen=True)
class Parallelism:
    tensor: TensorParallel = TensorParallel()
    context: ContextParallel = ContextParallel()

    def __post_init__(self) -> None:
        self.tensor.check()
        self.context.check()

    @property
    def group_size(self) -> int:
        """The ranks that work on each other's batches."""
        return self.tensor.size * self.context.size

    def check(self, model: nn.Module, ranks: int) -> None:
        if self.group_size == 1:
            return
        if not (encoders := _encoders(model)):
            raise UsageError(
                f"Tensor and context parallelism split HSTU's layers, and {type(model).__name__} has none. "
                "Remove tensor_parallel and context_parallel from trainer.strategy."
            )
        for encoder in encoders.values():
            if encoder.config.variant == "paper":
                raise UsageError("The paper's HSTU cannot be split. Set model.network.variant to nvidia.")
            if (heads := encoder.config.heads) % self.tensor.size:
                raise UsageError(
                    f"tensor_parallel.size is {self.tensor.size}, which does not divide the {heads} heads. "
                    f"Choose from: {_listed(size for size in divisors(heads) if ranks % size == 0)} "
                    f"(on {ranks} rank(s))."
                )
            if self.context.size > 1:
                encoder.layers[0].attention.blocks()
        if ranks % self.group_size:
            raise UsageError(
                f"tensor_parallel.size times context_parallel.size is {self.group_size}, which does not divide the "
                f"{ranks} rank(s). Choose their product from: {_listed(divisors(ranks))}; or change the ranks."
            )

    def apply(self, model: nn.Module, mesh: Mesh) -> "SplitWeights":
        """In place. Every rank must come with the same weights."""
        splits: dict[str, HeadSplit] = {}
        for path, encoder in _encoders(model).items() if self.group_size > 1 else ():
            for number, layer in enumerate(encoder.layers):
                if self.context.size > 1:
                    layer.attention = RingAttention(layer.attention.blocks(), mesh, self.context)
                if self.tensor.size > 1:
                    split_heads(layer, mesh.along("tensor"), mesh.along("tensor", on_host=True), self.tensor.sequence)
                    prefix = f"{path}.layers.{number}.".lstrip(".")
                    splits |= {prefix + name: split for name, split in head_splits(layer).items()}
            encoder.layers = SharedLayers(encoder.layers, mesh, self.tensor.sequence, encoder.schema.tokens_per_item)
        return SplitWeights(model, splits, mesh)


def _encoders(model: nn.Module) -> dict[str, Any]:
    return {path: part for path, part in model.named_modules() if isinstance(part, Encoder)}


def _listed(numbers: Iterable[int]) -> str:
    return ", ".join(map(str, numbers))


class SharedLayers(HSTULayers):
    """Runs the layers on all the batches of a group of ranks.

    Each rank still loads its own batch, looks up its own rows and computes its own loss. Only between the first layer
    and the last are its tokens elsewhere.
    """

    def __init__(self, layers: Iterable[nn.Module], mesh: Mesh, sequence: bool, tokens_per_item: int) -> None:
        super().__init__(layers)
        self._tokens_per_item = tokens_per_item
        self._group = mesh.along("context", "tensor")
        self._host_group = mesh.along("context", "tensor", on_host=True)
        self._stripes, self._tensor = mesh.context, mesh.tensor
        self._pieces = mesh.tensor if sequence else 1
        """What a stripe is cut into. Ranks of a tensor group hold a piece each, or all the same."""

    def forward(self, x: Tensor, mask: JaggedMask, candidates: Tensor | None = None) -> Tensor:
        # Between the hosts, so that no rank has to wait for its device to learn the sizes.
        sequences = self._host_group.gather_arrays(np.array([mask.lengths, mask.host_targets], np.int64).T)
        starts = np.cumsum([0, *(each[:, 0].sum() for each in sequences)])
        rows = max(1, -(-starts[-1] // (self._stripes * self._pieces)))  # On each rank.
        padding = rows * self._stripes * self._pieces - starts[-1]
        lengths, targets = np.concatenate([*sequences, [[padding, 0]]]).T
        joined = replace(
            mask,
            offsets=to_device(np.cumsum([0, *lengths]), x.device),
            targets=to_device(targets, x.device),
            lengths=lengths.tolist(),
            host_targets=targets.tolist(),
        )

        # A holder has an owner's tokens in the rows from bounds[holder, owner] to bounds[holder, owner + 1].
        me, holders = self._group.rank, np.arange(self._group.size)
        stripes, first_rows = holders // self._tensor, holders % self._pieces * rows
        bounds = (starts - stripes[:, None] + self._stripes - 1) // self._stripes
        bounds = bounds.clip(first_rows[:, None], first_rows[:, None] + rows)
        counts = np.diff(bounds)
        own = [np.arange(*bounds[at, me : me + 2]) * self._stripes + stripes[at] - starts[me] for at in holders]

        x = self._send(_rows(x, np.concatenate(own)), counts[:, me], counts[me])
        x = F.pad(x, (0, 0, 0, rows - len(x)))
        if candidates is None:
            return self._return(self.run(x, joined, None), counts, own)

        # All ranks' candidates, as tokens of the joined batch, and which of them each holder has.
        stride = self._tokens_per_item
        tokens = np.repeat(lengths.cumsum() - targets, targets // stride) + stride * ranges(
            0 * targets, targets // stride
        )
        row, stripe = np.divmod(tokens, self._stripes)
        held = [(stripe == stripes[at]) & (row // rows == at % self._pieces) for at in holders]
        owners = starts.searchsorted(tokens, side="right") - 1
        counts = np.array([np.bincount(owners[each], minlength=len(holders)) for each in held])
        pieces = [row[each] for each in held[stripes[me] * self._tensor :][: self._pieces]]
        x = self.run(x, joined, _scored(pieces, me % self._pieces, rows, x.device))
        return self._return(x, counts, [tokens[each & (owners == me)] for each in held])

    def _return(self, x: Tensor, counts: np.ndarray, own: list[np.ndarray]) -> Tensor:
        """Sends outputs to their owners. counts[holder, owner] is how many, and `own` which of this rank's each has."""
        me, holders = self._group.rank, np.arange(self._group.size)
        # Of the ranks that hold the same rows, each owner asks one.
        asked = (holders[:, None] - holders) % (self._tensor // self._pieces) == 0
        returned = np.flatnonzero(np.repeat(asked[me], counts[me]))
        x = self._send(_rows(x, returned), (counts * asked)[me], (counts * asked)[:, me])
        return _rows(x, np.concatenate([own[at] for at in holders[asked[:, me]]]).argsort(kind="stable"))

    def _send(self, x: Tensor, sent: np.ndarray, received: np.ndarray) -> Tensor:
        there = partial(self._group.all_to_all, sent=sent.tolist(), received=received.tolist())
        back = partial(self._group.all_to_all, sent=received.tolist(), received=sent.tolist())
        return exchanged(x, there, back)


def _scored(pieces: list[np.ndarray], own: int, rows: int, device: torch.device) -> Scored:
    """From a stripe's scored rows in each of its pieces. Ranks gather equal counts, so first rows fill them up."""
    count = max(1, *map(len, pieces))
    keys = [np.pad(each, (0, count - len(each)), constant_values=at * rows) for at, each in enumerate(pieces)]
    return Scored(*to_device(np.concatenate([keys[own] - own * rows, *keys]), device).tensor_split([count]))


def _rows(x: Tensor, indices: np.ndarray) -> Tensor:
    return x.index_select(0, to_device(indices, x.device))


def split_heads(layer: HSTULayer, group: RankGroup, host_group: RankGroup, sequence: bool) -> None:
    """Leaves the layer this rank's heads, and gives its ops the exchanges with the other ranks.

    Each exchange's backward pass is its adjoint. So where a group repeats the activations, each rank has a part of
    their gradient, and the parts add up when DDP averages the weights' gradients over all ranks.
    """
    for name, split in head_splits(layer).items():
        whole, (owner, _, attribute) = layer.get_parameter(name), name.partition(".")
        part = split.shard(whole.detach(), host_group).clone().to(whole.device)
        layer.get_submodule(owner).register_parameter(attribute, nn.Parameter(part))
    layer.heads //= group.size
    layer.exchange = _SequenceExchange(group) if sequence else _HeadExchange(group)


class _HeadExchange(Exchange):
    """Between the layers, every rank holds all the rows."""

    def __init__(self, group: RankGroup) -> None:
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


class SplitWeights:
    """DDP leaves them alone. Checkpoints hold them whole, so that they load under any parallelism."""

    def __init__(self, model: nn.Module, splits: dict[str, HeadSplit], mesh: Mesh) -> None:
        self.splits, self._ranks = splits, mesh.ranks
        self._names = {weight: name for name, weight in model.named_parameters() if name in splits}
        self._pending: list[Pending] = []
        self._mesh, self._averages = mesh, True
        if splits:
            self._copies, self._parts = mesh.along("data", "context"), mesh.along("tensor", on_host=True)
        for weight in self._names:
            weight.register_post_accumulate_grad_hook(self._start_averaging)

    def after_backward(self) -> None:
        while self._pending:
            self._pending.pop(0)()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """As DDP's: the gradients add up on each rank, and the next backward pass outside it averages them."""
        self._averages = False
        try:
            yield
        finally:
            self._averages = True

    def gradient_norm(self, weights: list[Tensor]) -> Tensor:
        """Of the whole weights, some of which may be split. It is the same on every rank."""
        gradients = {weight: weight.grad for weight in weights if weight.grad is not None}
        whole = nn.utils.get_total_norm([each for weight, each in gradients.items() if weight not in self._names])
        if not (parts := [each for weight, each in gradients.items() if weight in self._names]):
            return whole
        squares = self._mesh.along("tensor").all_reduce(nn.utils.get_total_norm(parts).square())
        return torch.sqrt(squares + whole.square())

    def reshape_weights(self, state: Mapping[str, Any], reshape: Reshape) -> dict[str, Any]:
        """`reshape` is HeadSplit.shard or HeadSplit.unshard."""
        changed = {
            name: reshape(split, state[name], self._parts) for name, split in self.splits.items() if name in state
        }
        return {**state, **changed}

    def reshape_moments(self, state: dict[str, Any], optimizer: Optimizer, reshape: Reshape) -> dict[str, Any]:
        """The same for an optimizer's state."""
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        moments = dict(state["state"])
        for number, weight in enumerate(weights):
            if weight in self._names and number in moments:
                split = self.splits[self._names[weight]]
                moments[number] = {
                    key: reshape(split, value, self._parts) if getattr(value, "ndim", 0) else value
                    for key, value in moments[number].items()
                }
        return state | {"state": moments}

    def _start_averaging(self, weight: Tensor) -> None:
        if not self._averages:
            return
        # Over all ranks, as DDP does: each copy's gradient is already the sum for its tensor group.
        assert weight.grad is not None
        weight.grad.div_(self._ranks)
        if self._copies.size > 1:
            self._pending.append(self._copies.start_all_reduce(weight.grad))
