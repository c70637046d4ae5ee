"""Kernels, each beside its plain reference."""

from recbench.kernels.attention import (
    Attention,
    BucketedAttention,
    ChunkedAttention,
    ReferenceAttention,
    TritonAttention,
    default_attention,
)
from recbench.kernels.jagged import JaggedMask, PaddedMask
from recbench.kernels.layer import FusedOps, LayerOps, PlainOps, default_ops

__all__ = [
    "Attention",
    "BucketedAttention",
    "ChunkedAttention",
    "FusedOps",
    "JaggedMask",
    "LayerOps",
    "PaddedMask",
    "PlainOps",
    "ReferenceAttention",
    "TritonAttention",
    "default_attention",
    "default_ops",
]
