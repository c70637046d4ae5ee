"""The layer's ops in ordinary PyTorch. The fused ones are tested against them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from recbench.kernels.layer.ops import (
    Exchange,
    LayerOps,
    LayerSettings,
    LayerWeights,
    Projection,
    rebuilding,
    recomputed,
)


class PlainOps(LayerOps):
    """One PyTorch op for each step, on any device."""

    has_meta_variant = True

    def project(self, x: Tensor, weights: LayerWeights, settings: LayerSettings) -> Projection:
        uvqk = _first_product(x, weights, settings)
        if settings.meta:
            u, v, q, k = uvqk.unflatten(1, (4, settings.heads, -1)).unbind(1)
            u, saving = _silu(u.flatten(1), settings)
        else:
            uvqk, saving = _silu(uvqk, settings)
            u, v, q, k = uvqk.unflatten(1, (4, settings.heads, -1)).unbind(1)
        return Projection(x, u.flatten(1), v, q, k, saving)

    def project_keys(self, x: Tensor, rows: Tensor, weights: LayerWeights, settings: LayerSettings) -> Projection:
        vk = _first_product(x, weights.for_keys(), settings)
        vk, saving = (vk, nullcontext()) if settings.meta else _silu(vk, settings)
        v, k = vk.unflatten(1, (2, settings.heads, -1)).unbind(1)
        return Projection(x.index_select(0, rows), v[:0], v, k[:0], k, saving)

    def output(
        self, attended: Tensor, projection: Projection, weights: LayerWeights, settings: LayerSettings
    ) -> Tensor:
        def product(attended: Tensor, u: Tensor) -> Tensor:
            norm = attended, weights.attention_norm_weight, weights.attention_norm_bias, settings.eps
            gated = u * (_norm(*norm) if settings.exchange.ranks == 1 else _SplitNorm.apply(*norm, settings.exchange))
            if settings.meta:
                gated = torch.cat([u, attended, gated], dim=1)
            if settings.dropout:  # F.dropout, as on a GPU. On a CPU that keeps a float for each value, not a byte.
                gated = torch.native_dropout(gated, settings.dropout, True)[0]
            return F.linear(gated, weights.output_weight)

        with projection.saving:
            update = _run(product, settings, attended, projection.u)
        return projection.residual + settings.exchange.reduce(update)


def _first_product(x: Tensor, weights: LayerWeights, settings: LayerSettings) -> Tensor:
    def product(x: Tensor) -> Tensor:
        normed = _norm(x, weights.input_norm_weight, weights.input_norm_bias, settings.eps)
        return F.linear(settings.exchange.gather(normed), weights.uvqk_weight, weights.uvqk_bias)

    return _run(product, settings, x)


def _silu(x: Tensor, settings: LayerSettings) -> tuple[Tensor, AbstractContextManager[Any]]:
    """With the context in which to use the result."""
    # torch.compile cannot follow `rebuilding`. It rebuilds what a checkpoint made, whoever saves it.
    if torch.compiler.is_compiling():
        return _run(F.silu, settings, x), nullcontext()
    activated = F.silu(x)
    return activated, rebuilding(activated, partial(F.silu, x.detach())) if settings.selective else nullcontext()


def _run(product: Callable[..., Tensor], settings: LayerSettings, *inputs: Tensor) -> Tensor:
    """A checkpoint's second run stops once the last op has saved its inputs, so the product is not repeated."""
    return recomputed(product, settings, *inputs) if settings.selective else product(*inputs)


def _norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Keeps its input's dtype. Autocast would widen it to float32, and double the activations' memory."""
    with torch.autocast(x.device.type, enabled=False):
        return F.layer_norm(x, weight.shape, weight.to(x.dtype), bias.to(x.dtype), eps)


class _SplitNorm(torch.autograd.Function):
    """The norm spans all ranks' heads. Exchanging two means for each token saves gathering them.

    By hand, as autograd would keep several float32 copies of the input.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, exchange: Exchange) -> Tensor:
        wide = x.to(weight.dtype)
        mean, mean_square = _means(exchange, wide, wide.square())
        inverse_deviation = ((mean_square - mean.square()).clamp_(min=0) + eps).rsqrt_()
        ctx.save_for_backward(x, weight, mean, inverse_deviation)
        ctx.exchange = exchange
        return (wide - mean).mul_(inverse_deviation).mul_(weight).add_(bias).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_deviation = ctx.saved_tensors
        normed, d_normed = (x - mean).mul_(inverse_deviation), d_out * weight
        shift, stretch = _means(ctx.exchange, d_normed, d_normed * normed)
        d_weight, d_bias = (d_out * normed).sum(dim=0), d_out.sum(dim=0, dtype=weight.dtype)
        dx = d_normed.sub_(shift).addcmul_(normed, stretch, value=-1).mul_(inverse_deviation)
        return dx.to(x.dtype), d_weight, d_bias, None, None


def _means(exchange: Exchange, *values: Tensor) -> tuple[Tensor, ...]:
    """Each token's, over all ranks' columns: [tokens, 1]."""
    return exchange.average(torch.stack([each.mean(dim=1, keepdim=True) for each in values])).unbind()
