"""The settings of the dense weights' optimizer."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from recbench.errors import UsageError, require_at_least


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
