"""Applies tensor and context parallelism to a model, and looks after the weights that it splits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from recbench.errors import UsageError
from recbench.models.hstu import HSTU
from recbench.parallel.config import ContextParallel, TensorParallel, divisors
from recbench.parallel.group import Arrival, Group
from recbench.parallel.mesh import Mesh
from recbench.parallel.ring import RingAttention
from recbench.parallel.shared_layers import SharedLayers
from recbench.parallel.tensor import CUTS, Cut, split_heads

Reshape = Callable[[Cut, Tensor, Group], Tensor]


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
        cuts: dict[str, Cut] = {}
        for path, encoder in _encoders(model).items() if self.group_size > 1 else ():
            for number, layer in enumerate(encoder.layers):
                if self.context.size > 1:
                    layer.attention = RingAttention(layer.attention.blocks(), mesh, self.context)
                if self.tensor.size > 1:
                    split_heads(layer, mesh.along("tensor"), mesh.along("tensor", on_host=True), self.tensor.sequence)
                    cuts |= {f"{path}.layers.{number}.{name}".lstrip("."): cut for name, cut in CUTS.items()}
            encoder.layers = SharedLayers(encoder.layers, mesh, self.tensor.sequence)
        return SplitWeights(model, cuts, mesh)


class SplitWeights:
    """DDP leaves them alone. Checkpoints hold them whole, so that they load under any parallelism."""

    def __init__(self, model: nn.Module, cuts: dict[str, Cut], mesh: Mesh) -> None:
        self.cuts, self._ranks = cuts, mesh.ranks
        self._names = {weight: name for name, weight in model.named_parameters() if name in cuts}
        self._pending: list[Arrival] = []
        if cuts:
            self._copies, self._parts = mesh.along("data", "context"), mesh.along("tensor", on_host=True)
        for weight in self._names:
            weight.register_post_accumulate_grad_hook(self._start_averaging)

    def after_backward(self) -> None:
        while self._pending:
            self._pending.pop(0)()

    def reshape_weights(self, state: Mapping[str, Any], reshape: Reshape) -> dict[str, Any]:
        """`reshape` is Cut.shard or Cut.unshard."""
        changed = {name: reshape(cut, state[name], self._parts) for name, cut in self.cuts.items() if name in state}
        return {**state, **changed}

    def reshape_moments(self, state: dict[str, Any], optimizer: Optimizer, reshape: Reshape) -> dict[str, Any]:
        """The same for an optimizer's state."""
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        moments = dict(state["state"])
        for number, weight in enumerate(weights):
            if weight in self._names and number in moments:
                cut = self.cuts[self._names[weight]]
                moments[number] = {
                    key: reshape(cut, value, self._parts) if getattr(value, "ndim", 0) else value
                    for key, value in moments[number].items()
                }
        return state | {"state": moments}

    def _start_averaging(self, weight: Tensor) -> None:
        # Over all ranks, as DDP does: each copy's gradient is already the sum for its tensor group.
        assert weight.grad is not None
        weight.grad.div_(self._ranks)
        if self._copies.size > 1:
            self._pending.append(self._copies.start_all_reduce(weight.grad))


def _encoders(model: nn.Module) -> dict[str, Any]:
    return {path: part for path, part in model.named_modules() if isinstance(part, HSTU)}


def _listed(numbers: Any) -> str:
    return ", ".join(map(str, numbers))
