"""Sweeps of an operation over grids of shapes. At each, it takes turns with a baseline that has torch's attention."""

import warnings
from abc import abstractmethod
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from recbench.data.workloads.distribution import Distribution
from recbench.errors import UsageError, require_at_least
from recbench.kernels import Attention, JaggedMask, default_attention
from recbench.micro.base import Benchmark, Metrics
from recbench.micro.passes import Passes
from recbench.tracking.failures import is_out_of_memory

DTYPE = torch.bfloat16

_BASELINE = "yardstick"  # Its name in the stored columns, and in benchmark.json.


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
class ShapeGrid:
    """Every combination of these values, which the report draws as one heat map.

    Args:
        batch: Sequences.
        length: Tokens in a sequence.
        heads: Attention heads.
        head_dim: Width of each head.
        zipf: Draw the lengths from a power law of this exponent, clamped at `length`. The baseline cannot run those.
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


class SdpaBaseline(Attention):
    """Causal softmax attention over sequences of one length: cuDNN's on a GPU, and no other."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, scale: float) -> Tensor:
        q, k, v = (x.unflatten(0, (len(mask.lengths), -1)).transpose(1, 2) for x in (q, k, v))
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if q.is_cuda else nullcontext():
            return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(0, 1)


class Sweep(Benchmark):
    def __init__(
        self,
        grids: dict[str, ShapeGrid | None],
        attention: Attention | None = None,
        iterations: int = 3,
        least_ms: float = 30,
    ) -> None:
        """Each shape's columns start with its name, as in `b32-t4096-h4-d256/both_ms`.

        The step itself is one forward and backward pass at each shape, without the baseline.

        Args:
            grids: The shapes, by the title of their heat map. One that two share is timed once. Null leaves one out.
            attention: Leave it out for TritonAttention on a GPU, and BucketedAttention on a CPU.
            iterations: The fewest passes in a row that a time is the mean of.
            least_ms: Short passes are repeated for about this long.
        """
        super().__init__()
        require_at_least(1, iterations=iterations)
        require_at_least(0, least_ms=least_ms)
        self.grids = {title: grid for title, grid in grids.items() if grid}
        if not self.grids:
            raise UsageError("model.grids is empty. Give at least one, such as {mine: {length: [1024, 4096]}}.")
        self.wanted_attention, self.iterations, self.least_ms = attention, iterations, least_ms
        self.shapes = list(dict.fromkeys(shape for grid in self.grids.values() for shape in grid.shapes()))
        self._masks: dict[Shape, JaggedMask] = {}  # Kept, as a mask holds the kernel's schedule.
        self._random = torch.empty(0)
        self._lost: Metrics = {}

    @abstractmethod
    def passes(self, shape: Shape, attention: Attention) -> Passes: ...

    @abstractmethod
    def flops(self, shape: Shape) -> tuple[float, float]:
        """Of the forward pass, and of both."""

    def memory(self, passes: Passes) -> Metrics:
        """Any further columns of a shape. The baseline has none."""
        return {}

    def setup(self, stage: str) -> None:
        super().setup(stage)
        device = self.trainer.strategy.root_device
        self.attention, self.baseline = self.wanted_attention or default_attention(device), SdpaBaseline()
        for shape in self.shapes:
            self.attention.check(device, shape.head_dim)

    def workload(self) -> dict[str, Any]:
        return {"operation": type(self).__name__, "shapes": [shape.name for shape in self.shapes]}

    def kernels(self) -> dict[str, Any]:
        return self.attention.describe(self.trainer.strategy.root_device, DTYPE)

    def run_artifacts(self) -> dict[str, Any]:
        sweep = {
            _BASELINE: "cuDNN" if self.trainer.strategy.root_device.type == "cuda" else "torch SDPA",
            "grids": {title: [shape.name for shape in grid.shapes()] for title, grid in self.grids.items()},
            "shapes": {shape.name: asdict(shape) | {"flops": self.flops(shape)} for shape in self.shapes},
        }
        return {"benchmark": {"workload": self.workload(), "sweep": sweep}, "kernels": self.kernels()}

    def prepare(self, step: int) -> Metrics:
        metrics: Metrics = {}
        for shape in self.shapes:
            turns = [("", self.attention)] + [(f"{_BASELINE}_", self.baseline)] * (shape.zipf is None)
            for prefix, attention in turns[:: -1 if step % 2 else 1]:  # The second finds the GPU warmer.
                metrics |= self._try(shape, attention, f"{shape.name}/{prefix}")
        for shape in self._fitting():  # So that `measure` draws no numbers.
            self.passes(shape, self.attention)
        return metrics | self._lost

    def measure(self, prepared: Metrics) -> Metrics:
        shapes = self._fitting()
        for shape in shapes:
            self.passes(shape, self.attention).run()
        tokens = sum(sum(self.mask(shape).lengths) for shape in shapes)
        return {"tokens": tokens, "flops": sum(self.flops(shape)[1] for shape in shapes)}

    def mask(self, shape: Shape) -> JaggedMask:
        if shape not in self._masks:
            self._masks[shape] = shape.mask(self.device)
        return self._masks[shape]

    def random(self, count: int, shape: Shape) -> list[Tensor]:
        """Different [tokens, width] tensors. All shapes share their memory."""
        size = count * sum(self.mask(shape).lengths) * shape.width
        if len(self._random) < size:
            self._random = torch.empty(0)
            self._random = torch.randn(size, dtype=DTYPE, device=self.device)
        return [each.detach() for each in self._random[:size].view(count, -1, shape.width)]

    def _fitting(self) -> list[Shape]:
        return [shape for shape in self.shapes if f"{shape.name}/out_of_memory" not in self._lost]

    def _time(self, shape: Shape, attention: Attention) -> Metrics:
        passes = self.passes(shape, attention)
        times = passes.time(self.iterations, self.least_ms)  # First, or a workspace or schedule would count as memory.
        return times if attention is self.baseline else times | self.memory(passes)

    def _try(self, shape: Shape, attention: Attention, prefix: str) -> Metrics:
        """What has failed once is not tried again."""
        if {f"{prefix}out_of_memory", f"{prefix}refused"} & self._lost.keys():
            return {}
        try:
            return {prefix + name: value for name, value in self._time(shape, attention).items()}
        except RuntimeError as error:
            if is_out_of_memory(str(error)):
                self._lost[f"{prefix}out_of_memory"] = 1
            elif attention is self.baseline:  # cuDNN's shapes depend on its version and the GPU.
                self._lost[f"{prefix}refused"] = 1
                warnings.warn(f"The baseline refused {shape.name}: {error}", stacklevel=1)
            else:
                raise
        self._random = torch.empty(0)  # It may be what fills the memory.
        torch.cuda.empty_cache()
        return {}
