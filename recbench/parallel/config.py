"""The settings of tensor and context parallelism, and of the types in which values travel between the ranks."""

import re
from dataclasses import dataclass
from typing import Literal

import torch

from recbench.errors import UsageError, require_at_least

RingSplit = tuple[int, int]
"""a×b: queries go round a ring of a ranks, and keys and values round a ring of b."""
TransitDtype = Literal["bf16", "fp16", "fp32"]

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Transit:
    """The types in which values travel between the ranks. Gradients cannot be fp16, in which most would round to 0.

    Args:
        rows: The looked-up rows of sharded tables, or their bags' sums.
        row_gradients: The gradients of those.
        dense_gradients: The gradients of the replicated weights, with those of data-parallel tables.
    """

    rows: TransitDtype = "fp32"
    row_gradients: Literal["bf16", "fp32"] = "fp32"
    dense_gradients: Literal["bf16", "fp32"] = "fp32"


@dataclass(frozen=True)
class TensorParallel:
    """Splits HSTU's heads over neighbouring ranks, which then all work on each other's batches.

    Args:
        size: Ranks in a group. It must divide the heads.
        sequence: Between the matrix products, split the tokens over the group, instead of repeating them.
    """

    size: int = 1
    sequence: bool = False

    def check(self) -> None:
        require_at_least(1, **{"tensor_parallel.size": self.size})
        if self.sequence and self.size == 1:
            raise UsageError("tensor_parallel.sequence needs a group to split tokens over. Raise tensor_parallel.size.")


@dataclass(frozen=True)
class ContextParallel:
    """Splits every sequence's tokens over a group of ranks, which attend to each other's by tiled ring attention.

    Args:
        size: Ranks in a group.
        forward: The forward pass's split, such as 2x4: queries go round 2 ranks, and keys and values round 4.
            Leave it out for the plain ring, 1 by `size`.
        backward: The backward pass's. Leave it out for that of the forward pass.
        output_dtype: Of partial outputs in transit. Leave it out for that of the activations.
        gradient_dtype: Of partial gradients in transit.
    """

    size: int = 1
    forward: str | None = None
    backward: str | None = None
    output_dtype: TransitDtype | None = None
    gradient_dtype: TransitDtype = "fp32"

    def check(self) -> None:
        require_at_least(1, **{"context_parallel.size": self.size})
        self.splits()

    def splits(self) -> tuple[RingSplit, RingSplit]:
        forward = parse_split(self.forward or f"1x{self.size}", self.size, "context_parallel.forward")
        return forward, parse_split(self.backward, self.size, "context_parallel.backward") if self.backward else forward


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, min(int(number**0.5), 2**16) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def splits_of(ranks: int) -> list[RingSplit]:
    return [(a, ranks // a) for a in divisors(ranks)]


def parse_split(text: str, ranks: int, setting: str) -> RingSplit:
    found = re.fullmatch(r"\s*([0-9]{1,9})\s*[xX×]\s*([0-9]{1,9})\s*", text)
    if not found or int(found[1]) * int(found[2]) != ranks:
        choices = ", ".join(f"{a}x{b}" for a, b in splits_of(ranks))
        raise UsageError(f"{setting} is {text!r}, but a×b must be the group's size, {ranks}. Choose from: {choices}.")
    return int(found[1]), int(found[2])
