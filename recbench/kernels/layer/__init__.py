"""All of an HSTU layer but its attention: in plain PyTorch, and fused."""

import torch

from recbench.kernels.layer.fp8 import Scales
from recbench.kernels.layer.fused import FusedOps
from recbench.kernels.layer.ops import Exchange, LayerOps, LayerSettings, LayerWeights, Projection, Term
from recbench.kernels.layer.plain import PlainOps

__all__ = [
    "Exchange",
    "FusedOps",
    "LayerOps",
    "LayerSettings",
    "LayerWeights",
    "PlainOps",
    "Projection",
    "Scales",
    "Term",
    "default_ops",
]


def default_ops(device: torch.device) -> LayerOps:
    return FusedOps() if device.type == "cuda" else PlainOps()
