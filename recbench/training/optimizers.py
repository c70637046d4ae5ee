"""The optimizer of the dense weights, and the accumulation of gradients for it and for the tables."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from recbench.errors import UsageError, require_at_least
from recbench.parallel.recommender import ShardedRecommender
from recbench.records import phase
from recbench.training.checkpoint import RandomState, random_state

BuildOptimizer = Callable[[Iterable[nn.Parameter]], Optimizer]


@dataclass(frozen=True)
class DenseOptimizer:
    """The optimizer of everything but the tables.

    Args:
        name: The update rule.
        lr: The learning rate.
        weight_decay: As the torch optimizer of that name defines it.
        betas: Adam's decay rates.
    """

    name: Literal["adam", "adamw", "adagrad", "sgd"] = "adam"
    lr: float = 0.001
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)

    def __post_init__(self) -> None:
        require_at_least(0, lr=self.lr, weight_decay=self.weight_decay)
        if not all(0 <= beta < 1 for beta in self.betas):
            raise UsageError(f"betas must each be at least 0 and under 1, not {self.betas}.")

    def build(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        settings: dict[str, Any] = {"lr": self.lr, "weight_decay": self.weight_decay}
        if self.name == "adagrad":  # It has no fused kernel for CUDA.
            return torch.optim.Adagrad(parameters, **settings)
        if self.name == "sgd":
            return torch.optim.SGD(parameters, fused=True, **settings)
        rule = torch.optim.Adam if self.name == "adam" else torch.optim.AdamW
        return rule(parameters, betas=self.betas, fused=True, **settings)


def state_per_weight(build: BuildOptimizer) -> float:
    """How many values the optimizer keeps for each value of a matrix. It finds out by taking a step."""
    weight = nn.Parameter(torch.zeros(64, 64, device="cpu"))
    weight.grad, optimizer = torch.ones_like(weight), build([weight])
    optimizer.step()
    state = [value for value in optimizer.state[weight].values() if isinstance(value, Tensor) and value.ndim]
    return sum(value.numel() for value in state) / weight.numel()


class Accumulation:
    """Makes one optimizer step of several batches. A pipeline, which steps after each, takes it for its optimizer.

    The step's loss is the mean of all its terms, whose number is known only after the last batch. So each batch's terms
    are divided by the first one's number, which keeps the gradients at their usual size, and the sum is then corrected.
    """

    def __init__(self, sharded: ShardedRecommender, optimizer: Optimizer) -> None:
        self._sharded, self._optimizer, self._tables = sharded, optimizer, sharded.module.tables
        self._weights = [*sharded.module.model.parameters(), *self._tables.parameters()]
        self._last = False
        self.terms: list[Tensor] = []
        """Of each batch since the last step."""
        self.random_state: RandomState = {}
        """From before the first of those."""

    @contextmanager
    def batch(self, last: bool) -> Iterator[None]:
        """Around a pipeline's `progress`."""
        if not self.terms:
            self.random_state = random_state(self._sharded.device)
        self._last = last
        for store in self._tables.stores():
            store.accumulate(last)
        with nullcontext() if last else self._sharded.no_sync():
            yield

    def zero_grad(self) -> None:
        if not self.terms:
            self._optimizer.zero_grad()
            self._tables.zero_grad()  # If an epoch was cut short, the replicated ones still have gradients.

    def weighted(self, mean: Tensor) -> Tensor:
        """What to differentiate, given the batch's own loss."""
        terms = self._sharded.loss_terms
        self.terms.append(terms if isinstance(terms, Tensor) else torch.full((), terms, device=mean.device))
        return mean * (self.terms[-1].clamp(min=1) / self.terms[0].clamp(min=1))

    def step(self) -> None:
        if not self._last:
            return
        terms, self.terms = torch.stack(self.terms), []
        with phase("optimizer_ms"), torch.autocast(terms.device.type, enabled=False):
            scale = terms[0].clamp(min=1) / terms.sum().clamp(min=1)
            if gradients := [weight.grad for weight in self._weights if weight.grad is not None]:
                torch._foreach_mul_(gradients, scale)
            for store in self._tables.stores():
                store.apply_accumulated(scale)
            self._tables.after_backward()
        self._optimizer.step()
