"""Times one HSTU layer over shapes, beside the same layer with cuDNN's attention."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from recbench.kernels import Attention, LayerOps, default_ops
from recbench.micro.base import Metrics
from recbench.micro.passes import Passes
from recbench.micro.sweep import DTYPE, Shape, Sweep
from recbench.models.hstu import HSTUConfig, HSTULayer, Recompute, hstu_flops


class LayerSweep(Sweep):
    def __init__(
        self, ops: LayerOps | None = None, recompute: Recompute = "none", dropout: float = 0.2, **kwargs: Any
    ) -> None:
        """A layer as wide as all its heads, under bf16 autocast. It also reports each shape's `activation_gib`.

        Args:
            ops: Leave it out for FusedOps on a GPU, and PlainOps on a CPU.
            recompute: What the backward pass computes again, instead of keeping it.
            dropout: Applied to the gated output.
        """
        super().__init__(**kwargs)
        self.wanted_ops, self.recompute = ops, recompute
        self.configs = {
            shape: HSTUConfig(1, shape.width, shape.heads, shape.head_dim, dropout) for shape in self.shapes
        }
        self._layers: dict[tuple[Shape, bool], HSTULayer] = {}

    def setup(self, stage: str) -> None:
        super().setup(stage)
        device = self.trainer.strategy.root_device
        self.ops = self.wanted_ops or default_ops(device)
        for shape in self.shapes:
            self.ops.check(device, shape.width, shape.width, DTYPE)

    def kernels(self) -> dict[str, Any]:
        return super().kernels() | {"ops": type(self.ops).__name__, "recompute": self.recompute}

    def passes(self, shape: Shape, attention: Attention) -> Passes:
        (x, d_out), mask = self.random(2, shape), self.mask(shape)
        if (key := (shape, attention is self.baseline)) not in self._layers:
            with self.device:
                layer = HSTULayer(self.configs[shape], attention, 1 / shape.length, self.ops, self.recompute)
            self._layers[key] = layer
        layer = self._layers[key]

        def forward() -> Tensor:
            with torch.autocast(x.device.type, DTYPE):
                return layer(x, mask)

        return Passes(forward, [x.requires_grad_(), *layer.parameters()], d_out)

    def memory(self, passes: Passes) -> Metrics:
        return {"activation_gib": passes.kept_bytes() / 2**30}

    def flops(self, shape: Shape) -> tuple[float, float]:
        both = float(hstu_flops(self.configs[shape], 0, shape.lengths, np.zeros(shape.batch)).sum())
        attention = shape.attention_forward_flops
        return attention + (both - 3.5 * attention) / 3, both
