"""Times tiled ring attention under each split of the ranks: every block and hop alone, and the passes as they run."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, cast

import numpy as np
import torch
from torch import Tensor

from recbench.errors import UsageError, require_at_least
from recbench.kernels import JaggedMask, default_attention
from recbench.kernels.blocks import BlockKernel, FlashSoftmaxBlocks, PlainSoftmaxBlocks
from recbench.micro.base import Benchmark, Metrics
from recbench.micro.timer import Timer
from recbench.parallel.config import DTYPES, ContextParallel, TransitDtype, parse_split, splits_of
from recbench.parallel.mesh import Pending, RankGroup
from recbench.parallel.ring import RingAttention, RingHooks
from recbench.training.strategy import RankStrategy


class RingBenchmark(Benchmark):
    distributed = True

    def __init__(
        self,
        attention: Literal["hstu", "softmax"] = "hstu",
        tokens: int = 8192,
        sequences: int = 1,
        heads: int = 32,
        head_dim: int = 128,
        dtype: TransitDtype = "bf16",
        output_dtype: TransitDtype | None = None,
        gradient_dtype: TransitDtype = "fp32",
        splits: Sequence[str] | None = None,
    ) -> None:
        """Causal attention over all the ranks. Each split's columns start with it, as in `2x4/fwd_kv_comm_ms`.

        Args:
            attention: On a GPU, our Triton kernel or torch's FlashAttention. On a CPU, plain PyTorch.
            tokens: On each rank.
            sequences: All the ranks' tokens are cut into this many, at seeded random places.
            heads: Attention heads.
            head_dim: Width of each head.
            dtype: Of Q, K and V.
            output_dtype: Of partial outputs in transit. Leave it out for `dtype`.
            gradient_dtype: Of partial gradients in transit.
            splits: Such as [1x8, 2x4]. Leave it out for every a×b of the ranks.
        """
        super().__init__()
        require_at_least(1, tokens=tokens, sequences=sequences, heads=heads, head_dim=head_dim)
        self.attention, self.sequences, self.shape = attention, sequences, (tokens, heads, head_dim)
        self.input_dtype, self.output_dtype, self.gradient_dtype = dtype, output_dtype, gradient_dtype
        self.wanted_splits = splits

    def setup(self, stage: str) -> None:
        super().setup(stage)
        ranks = self.trainer.world_size
        splits = [parse_split(text, ranks, "model.splits") for text in self.wanted_splits or ()] or splits_of(ranks)
        self.splits = [f"{a}x{b}" for a, b in sorted(set(splits))]
        self.kernel = self._choose_kernel(self.trainer.strategy.root_device)

    def workload(self) -> dict[str, Any]:
        return {"attention": self.attention, "shape": self.shape, "sequences": self.sequences, "splits": self.splits}

    def run_artifacts(self) -> dict[str, Any]:
        return super().run_artifacts() | {"kernels": {"attention": type(self.kernel).__name__}}

    def on_train_start(self) -> None:
        ranks = self.trainer.world_size
        total = ranks * self.shape[0]
        offsets = np.sort([0, total, *np.random.default_rng(0).integers(total, size=self.sequences - 1)])
        on_device = torch.tensor(offsets, device=self.device)
        self.mask = JaggedMask(on_device, torch.zeros_like(on_device[1:]), np.diff(offsets).tolist())
        seeded = torch.Generator(self.device).manual_seed(self.global_rank)
        inputs = torch.randn(4, *self.shape, generator=seeded, device=self.device, dtype=DTYPES[self.input_dtype])
        self.q, self.k, self.v, self.d_out = inputs

        mesh = cast(RankStrategy, self.trainer.strategy).new_mesh(context=ranks)
        self.rings = {
            split: RingAttention(self.kernel, mesh, ContextParallel(ranks, split, split, *self._transit_dtypes))
            for split in self.splits
        }

    def prepare(self, step: int) -> Metrics:
        metrics: Metrics = {}
        first = None
        for split, ring in self.rings.items():
            ring.meter = meter = _OneAtATime(self)
            totals = self._forward(ring)
            results = [totals[0], *self._backward(ring, totals)]
            ring.meter = RingHooks()
            metrics |= {f"{split}/{name}": value for name, value in meter.metrics().items()}
            self._require_alike(results, first := first or results, split)
        return metrics

    def measure(self, prepared: Metrics) -> Metrics:
        timer = Timer(self.device)
        for split, ring in self.rings.items():
            self.barrier()
            with timer.span(f"{split}/forward_ms"):
                totals = self._forward(ring)
            self.barrier()
            with timer.span(f"{split}/backward_ms"):
                _gradients = self._backward(ring, totals)
        pairs = sum(length**2 / 2 for length in self.mask.lengths) / self.trainer.world_size
        flops = 3.5 * 4 * self.shape[1] * self.shape[2] * pairs
        return timer.means() | {"tokens": len(self.rings) * self.shape[0], "flops": len(self.rings) * flops}

    @property
    def _transit_dtypes(self) -> tuple[TransitDtype | None, TransitDtype]:
        return self.output_dtype, self.gradient_dtype

    def _forward(self, ring: RingAttention) -> Sequence[Tensor]:
        return ring.forward(self.q, self.k, self.v, self.mask, self._scale)

    def _backward(self, ring: RingAttention, totals: Sequence[Tensor]) -> Sequence[Tensor]:
        kept = totals if self.kernel.needs_output else ()
        return ring.backward([self.q, self.d_out, *kept], self.k, self.v, self.mask, self._scale)

    @property
    def _scale(self) -> float:
        return max(self.mask.lengths) ** -0.5  # Keeps the results near 1, and so within fp16's range.

    def _require_alike(self, results: list[Tensor], first: list[Tensor], split: str) -> None:
        # Each hop rounds once, and the errors add like a random walk.
        rounding = max(torch.finfo(DTYPES[name]).eps for name in (self.input_dtype, *self._transit_dtypes) if name)
        tolerance = max(1e-4, 2 * rounding * self.trainer.world_size**0.5)
        for name, found, expected in zip(("output", "dQ", "dK", "dV"), results, first, strict=True):
            if not (found.float() - expected).norm() <= tolerance * expected.float().norm().clamp(min=1):
                raise RuntimeError(f"The {name} of split {split} differs from that of {self.splits[0]}, or is NaN.")

    def _choose_kernel(self, device: torch.device) -> BlockKernel:
        if self.attention == "hstu":
            attention = default_attention(device)
            attention.check(device, self.shape[2])
            return attention.blocks()
        if device.type != "cuda":
            return PlainSoftmaxBlocks()
        if self.input_dtype == "fp32" or self.shape[2] % 8 or self.shape[2] > 256:
            raise UsageError("FlashAttention takes a model.dtype of bf16 or fp16, and a head_dim of 8, 16, ... 256.")
        return FlashSoftmaxBlocks()


class _OneAtATime(RingHooks):
    """Overlaps nothing. The ranks start each hop together, so that its time holds no wait for a slower one."""

    def __init__(self, benchmark: Benchmark) -> None:
        self._barrier, self._timer = benchmark.barrier, Timer(benchmark.device)
        self._bytes = {"fwd_bytes": 0, "bwd_bytes": 0}

    def block(self, name: str) -> AbstractContextManager[None]:
        return self._timer.span(f"{name}_ms")

    def hop(self, name: str, ring: RankGroup, message: Tensor) -> Pending:
        self._barrier()
        with self.block(f"{name}_comm"):
            arrived = ring.pass_on(message)()
        for column in (f"{name}_bytes", f"{name.partition('_')[0]}_bytes"):
            self._bytes[column] = self._bytes.get(column, 0) + message.nbytes
        return lambda: arrived

    def metrics(self) -> Metrics:
        """Times are those of one block or hop. Bytes are all that this rank sent."""
        return self._timer.means() | self._bytes
