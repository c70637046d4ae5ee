"""Launches the four passes of the Triton attention kernel, and ties them into autograd."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from recbench.kernels.blocks import Block
from recbench.kernels.mask import JaggedMask
from recbench.kernels.triton_attention_pass import attention_pass


class Tiling(NamedTuple):
    owned: int
    """Rows of the result that one program computes."""
    streamed: int
    """Rows of the other side that it reads at a time."""
    warps: int
    stages: int


# By padded head dim: the tilings of the value passes (out, dV) and of the score passes (dQ, dK).
# They are the fastest of a sweep on an H100, with 32 sequences of 4,096 tokens.
HOPPER_TILINGS = {
    16: (Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)),
    32: (Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)),
    64: (Tiling(128, 64, 4, 3), Tiling(64, 64, 4, 3)),
    128: (Tiling(128, 64, 4, 2), Tiling(128, 64, 8, 3)),
    256: (Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 3)),
}


@cache
def choose_tiling(device: torch.device, dtype: torch.dtype, head_dim: int, score_pass: bool) -> Tiling:
    if device.type == "cuda" and dtype.itemsize == 2 and torch.cuda.get_device_capability(device)[0] == 9:
        return HOPPER_TILINGS[head_dim][score_pass]
    # Small enough for the 99 KiB of shared memory that every GPU since Ampere has.
    return Tiling(32, 32, 4, 2) if head_dim * dtype.itemsize <= 256 else Tiling(16, 16, 4, 1)


def jagged_attention(q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, scale: float) -> Tensor:
    if q.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise TypeError(f"TritonAttention takes bfloat16, float16 or float32, not {q.dtype}.")
    head_dim = q.shape[-1]
    out = _JaggedAttention.apply(*map(_padded, (q, k, v)), mask, head_dim**-0.5, scale)
    return out if out.shape == q.shape else out[..., :head_dim]


def add_block_output(block: Block, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
    q, k, v = (_aligned(_padded(x)) for x in (q, k, v))
    _add_pass(out, (q, None), (k, v), block, owns_keys=False)


def add_block_gradients(block: Block, q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, totals: Sequence[Tensor]) -> None:
    q, k, v, d_out = (_aligned(_padded(x)) for x in (q, k, v, d_out))
    dq, dk, dv = totals
    _add_pass(dq, (q, d_out), (k, v), block, owns_keys=False)
    _add_pass(dk, (k, v), (q, d_out), block, owns_keys=True)
    _add_pass(dv, (k, None), (q, d_out), block, owns_keys=True)


def _add_pass(
    total: Tensor, owned: tuple[Tensor, Tensor | None], streamed: tuple[Tensor, Tensor], block: Block, owns_keys: bool
) -> None:
    head_dim, padded = total.shape[-1], _padded(total)
    alpha = head_dim**-0.5
    scale = block.scale if owned[1] is None else alpha * block.scale
    sides = (block.key_stripe, block.query_stripe) if owns_keys else (block.query_stripe, block.key_stripe)
    run_pass(owned, streamed, block.mask, alpha, scale, owns_keys, (block.stripes, *sides), padded)
    if padded is not total:
        total.copy_(padded[..., :head_dim])


class _JaggedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, alpha: float, scale: float) -> Tensor:
        q, k, v = _aligned(q), _aligned(k), _aligned(v)
        ctx.save_for_backward(q, k, v)
        ctx.settings = mask, alpha, scale
        return run_pass((q, None), (k, v), mask, alpha, scale, owns_keys=False)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        mask, alpha, scale = ctx.settings
        d_out = _aligned(d_out)
        dq = run_pass((q, d_out), (k, v), mask, alpha, alpha * scale, owns_keys=False)
        dk = run_pass((k, v), (q, d_out), mask, alpha, alpha * scale, owns_keys=True)
        dv = run_pass((k, None), (q, d_out), mask, alpha, scale, owns_keys=True)
        return dq, dk, dv, None, None, None


def run_pass(
    owned: tuple[Tensor, Tensor | None],
    streamed: tuple[Tensor, Tensor],
    mask: JaggedMask,
    alpha: float,
    scale: float,
    owns_keys: bool,
    stripes: tuple[int, int, int] = (1, 0, 0),
    add_to: Tensor | None = None,
) -> Tensor:
    """One launch of `attention_pass`. A second owned tensor makes it a score pass.

    `stripes` is their number, the owned one and the streamed one.
    """
    a, b = owned
    out = torch.empty(a.shape, dtype=a.dtype, device=a.device) if add_to is None else add_to
    tokens, heads, head_dim = a.shape
    if not tokens:
        return out
    tiling = choose_tiling(a.device, a.dtype, head_dim, b is not None)
    tiles = triton.cdiv(max(mask.lengths), tiling.owned * stripes[0])
    attention_pass[(tiles * heads * len(mask.lengths),)](
        _descriptor(a, tiling.owned),
        None if b is None else _descriptor(b, tiling.owned),
        _descriptor(streamed[0], tiling.streamed),
        _descriptor(streamed[1], tiling.streamed),
        out,
        mask.offsets,
        mask.targets,
        tiles,
        alpha,
        scale,
        *stripes[1:],
        STRIPES=stripes[0],
        ADD=add_to is not None,
        HEADS=heads,
        HEAD_DIM=head_dim,
        CONTEXT=mask.context,
        WINDOW=mask.window,
        GROUP=mask.target_group,
        OWNS_KEYS=owns_keys,
        OWNED=tiling.owned,
        STREAMED=tiling.streamed,
        APPROXIMATE=a.is_cuda and a.dtype.itemsize == 2,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out


def _padded(x: Tensor) -> Tensor:
    """To a head dim that the kernel has. Zeros add nothing to a dot product, so this is exact."""
    padding = max(16, triton.next_power_of_2(x.shape[-1])) - x.shape[-1]
    return F.pad(x, (0, padding)) if padding else x


def _aligned(x: Tensor) -> Tensor:
    """`x` as the copy engine can read it. Column slices of a fused projection pass without a copy."""
    readable = x.stride()[1:] == (x.shape[2], 1) and x.stride(0) >= x.shape[1] * x.shape[2]
    if readable and x.data_ptr() % 16 == 0 and x.stride(0) * x.itemsize % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _descriptor(x: Tensor, rows: int) -> TensorDescriptor:
    tokens, heads, head_dim = x.shape
    return TensorDescriptor(x, [tokens, heads * head_dim], [x.stride(0), 1], [rows, head_dim])
