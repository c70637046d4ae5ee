"""Layers with random weights, and one pass through them."""

import torch
from triton_tools import KERNEL_DEVICE

from recbench.kernels import Attention
from recbench.models.hstu import HSTUConfig, HSTULayer, Scored


class Mixing(Attention):
    """Cheap at any size, and keeps Q, K and V as a fused attention does. Each row depends only on its own."""

    def __call__(self, q, k, v, mask, scale):
        return _Mixing.apply(q, k, v)


class _Mixing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        ctx.save_for_backward(q, k, v)
        return torch.addcmul(v, q, k)

    @staticmethod
    def backward(ctx, d_out):
        q, k, _ = ctx.saved_tensors
        return d_out * k, d_out * q, d_out


def make_layer(
    ops,
    width=24,
    heads=2,
    head_dim=8,
    dropout=0.0,
    recompute="none",
    attention=None,
    device=KERNEL_DEVICE,
    variant="nvidia",
    fp8=False,
):
    torch.manual_seed(0)
    config = HSTUConfig(1, width, heads, head_dim, dropout, variant=variant)
    layer = HSTULayer(config, attention or Mixing(), 0.1, ops, recompute, fp8)
    with torch.no_grad():
        for weight in layer.parameters():
            if weight.ndim == 1:  # A norm's start as ones and zeros, which would hide mistakes.
                weight.add_(0.5 * torch.randn_like(weight))
    return layer.to(device)


def make_inputs(tokens, width, dtype=torch.float32, device=KERNEL_DEVICE):
    """x and the result's gradient. x is small, or the residual would drown what the layer adds."""
    x, d_out = torch.randn(2, tokens, width, generator=torch.Generator().manual_seed(1))
    return (0.1 * x + 0.05).to(device, dtype), d_out.to(device, dtype)


def one_pass(layer, x, d_out, mask=None, autocast=None, seed=2, rows=None, alone=True):
    """The result and every gradient, by name. A 16-bit x runs under autocast.

    With `rows`, the result has only those: computed `alone`, or picked from all.
    """
    autocast = autocast or (x.dtype if x.itemsize == 2 else None)
    torch.manual_seed(seed)
    layer.zero_grad()
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        out = layer(x, mask, Scored(rows, rows) if rows is not None and alone else None)
    out = out if alone or rows is None else out[rows]
    out.backward(d_out[: len(out)])
    return {"out": out.detach(), "x": x.grad} | {name: weight.grad for name, weight in layer.named_parameters()}


def errors(found, expected):
    """Relative, by name. For the tokens' tensors it is the worst row's, so that one wrong row cannot hide."""
    worst = {}
    for name, wanted in expected.items():
        dim = 1 if name in ("out", "x") else None
        off = (found[name].double() - wanted).norm(dim=dim)
        worst[name] = (off / wanted.norm(dim=dim)).where(off != 0, 0).nan_to_num(9).max().item()
    return worst
