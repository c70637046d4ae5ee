"""The shapes that a sweep of attention or of a layer goes through."""

from dataclasses import dataclass, field
from itertools import product

import numpy as np
import torch

from recbench.errors import UsageError
from recbench.kernels import JaggedMask
from recbench.workloads.distribution import Distribution


@dataclass(frozen=True)
class Shape:
    batch: int
    length: int
    heads: int
    head_dim: int
    zipf: float | None = None

    @property
    def name(self) -> str:
        return f"b{self.batch}-t{self.length}-h{self.heads}-d{self.head_dim}" + (
            f"-z{self.zipf:g}" if self.zipf else ""
        )

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def lengths(self) -> np.ndarray:
        """The same in every run."""
        if self.zipf is None:
            return np.full(self.batch, self.length)
        return Distribution(self.length, 1, self.zipf, "clamp").sample(np.random.default_rng(0), self.batch)

    @property
    def attention_forward_flops(self) -> float:
        """By NVIDIA's formula: two products over the causal half."""
        return 2 * self.width * float(np.square(self.lengths, dtype=np.float64).sum())

    def mask(self, device: torch.device) -> JaggedMask:
        lengths = self.lengths
        offsets = torch.tensor([0, *lengths.cumsum().tolist()], device=device)
        return JaggedMask(offsets, torch.zeros_like(offsets[1:]), lengths.tolist(), host_targets=[0] * self.batch)


@dataclass(frozen=True)
class Grid:
    """Every combination of these values, which the report draws as one heat map.

    Args:
        batch: Sequences.
        length: Tokens in a sequence.
        heads: Attention heads.
        head_dim: Width of each head.
        zipf: Draw the lengths from a power law of this exponent, clamped at `length`. The yardstick cannot run those.
    """

    batch: list[int] = field(default_factory=lambda: [32])
    length: list[int] = field(default_factory=lambda: [4096])
    heads: list[int] = field(default_factory=lambda: [4])
    head_dim: list[int] = field(default_factory=lambda: [256])
    zipf: float | None = None

    def __post_init__(self) -> None:
        for name in ("batch", "length", "heads", "head_dim"):
            if not (values := getattr(self, name)) or min(values) < 1:
                raise UsageError(f"A grid's {name} must be a list of positive numbers, not {values}.")
        if self.zipf is not None and not 1 < self.zipf < 100:
            raise UsageError(f"A grid's zipf is an exponent between 1 and 100, such as 1.2, not {self.zipf}.")

    def shapes(self) -> list[Shape]:
        axes = (sorted(set(values)) for values in (self.batch, self.length, self.heads, self.head_dim))
        return [Shape(batch, length, heads, dim, self.zipf) for batch, length, heads, dim in product(*axes)]
