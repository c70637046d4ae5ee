"""Ties a pair of attention kernels into autograd, and gives them inputs that they can read."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from recbench.kernels.mask import JaggedMask


def jagged_attention(kernels: ModuleType, q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, scale: float) -> Tensor:
    """`kernels` has the functions `output` and `gradients`."""
    if not len(q):
        return q + k + v
    head_dim = q.shape[-1]
    out = _JaggedAttention.apply(kernels, *map(pad_heads, (q, k, v)), mask, head_dim**-0.5, scale)
    return out if out.shape == q.shape else out[..., :head_dim]


class _JaggedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: ModuleType, q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> Tensor:
        q, k, v = aligned(q), aligned(k), aligned(v)
        ctx.save_for_backward(q, k, v)
        ctx.kernels, ctx.settings = kernels, settings
        return kernels.output(q, k, v, *settings)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.kernels.gradients(*ctx.saved_tensors, aligned(d_out), *ctx.settings), None, None, None


def pad_heads(x: Tensor) -> Tensor:
    """To a head dim that the kernels have. Zeros add nothing to a dot product, so this is exact."""
    padding = max(16, 1 << (x.shape[-1] - 1).bit_length()) - x.shape[-1]
    return F.pad(x, (0, padding)) if padding else x


def aligned(x: Tensor) -> Tensor:
    """`x` as the copy engine can read it. Column slices of a fused projection pass without a copy."""
    readable = x.stride()[1:] == (x.shape[2], 1) and x.stride(0) >= x.shape[1] * x.shape[2]
    if readable and x.data_ptr() % 16 == 0 and x.stride(0) * x.itemsize % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)
