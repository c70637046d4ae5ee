"""Kernels, each beside its plain reference."""

from recbench.kernels.attention import (
    Attention,
    BucketedAttention,
    ReferenceAttention,
    TritonAttention,
    default_attention,
)
from recbench.kernels.mask import JaggedMask

__all__ = [
    "Attention",
    "BucketedAttention",
    "JaggedMask",
    "ReferenceAttention",
    "TritonAttention",
    "default_attention",
]
