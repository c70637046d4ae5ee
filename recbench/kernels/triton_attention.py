"""Launches the four passes of the portable attention kernel, for a whole batch or for a block of ring attention."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from recbench.kernels.blocks import Block
from recbench.kernels.devices import is_hopper
from recbench.kernels.jagged import aligned, pad_heads
from recbench.kernels.mask import JaggedMask
from recbench.kernels.schedule import BlockSizes, key_tiles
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


def choose_tiling(device: torch.device, dtype: torch.dtype, head_dim: int, score_pass: bool) -> Tiling:
    if dtype.itemsize == 2 and is_hopper(device):
        return HOPPER_TILINGS[head_dim][score_pass]
    # Small enough for the 99 KiB of shared memory that every GPU since Ampere has.
    return Tiling(32, 32, 4, 2) if head_dim * dtype.itemsize <= 256 else Tiling(16, 16, 4, 1)


def output(q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, alpha: float, scale: float) -> Tensor:
    return run_pass((q, None), (k, v), mask, alpha, scale, owns_keys=False)


def gradients(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, mask: JaggedMask, alpha: float, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    dq = run_pass((q, d_out), (k, v), mask, alpha, alpha * scale, owns_keys=False)
    dk = run_pass((k, v), (q, d_out), mask, alpha, alpha * scale, owns_keys=True)
    dv = run_pass((k, None), (q, d_out), mask, alpha, scale, owns_keys=True)
    return dq, dk, dv


def add_block_output(block: Block, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
    q, k, v = (aligned(pad_heads(x)) for x in (q, k, v))
    _add_pass(out, (q, None), (k, v), block, owns_keys=False)


def add_block_gradients(block: Block, q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, totals: Sequence[Tensor]) -> None:
    q, k, v, d_out = (aligned(pad_heads(x)) for x in (q, k, v, d_out))
    dq, dk, dv = totals
    _add_pass(dq, (q, d_out), (k, v), block, owns_keys=False)
    _add_pass(dk, (k, v), (q, d_out), block, owns_keys=True)
    _add_pass(dv, (k, None), (q, d_out), block, owns_keys=True)


def _add_pass(
    total: Tensor, owned: tuple[Tensor, Tensor | None], streamed: tuple[Tensor, Tensor], block: Block, owns_keys: bool
) -> None:
    head_dim, padded = total.shape[-1], pad_heads(total)
    alpha = head_dim**-0.5
    scale = block.scale if owned[1] is None else alpha * block.scale
    sides = (block.key_stripe, block.query_stripe) if owns_keys else (block.query_stripe, block.key_stripe)
    run_pass(owned, streamed, block.mask, alpha, scale, owns_keys, (block.stripes, *sides), padded)
    if padded is not total:
        total.copy_(padded[..., :head_dim])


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
    span = tiling.owned * stripes[0]
    tiles = key_tiles(mask, heads, BlockSizes(span, span))
    context, window, group = mask.rules
    attention_pass[(len(tiles),)](
        _descriptor(a, tiling.owned),
        None if b is None else _descriptor(b, tiling.owned),
        _descriptor(streamed[0], tiling.streamed),
        _descriptor(streamed[1], tiling.streamed),
        out,
        tiles,
        mask.targets.contiguous(),
        alpha,
        scale,
        *stripes[1:],
        STRIPES=stripes[0],
        ADD=add_to is not None,
        HEADS=heads,
        HEAD_DIM=head_dim,
        CONTEXT=context,
        WINDOW=window,
        GROUP=group,
        OWNS_KEYS=owns_keys,
        OWNED=tiling.owned,
        STREAMED=tiling.streamed,
        APPROXIMATE=a.is_cuda and a.dtype.itemsize == 2,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out


def _descriptor(x: Tensor, rows: int) -> TensorDescriptor:
    tokens, heads, head_dim = x.shape
    return TensorDescriptor(x, [tokens, heads * head_dim], [x.stride(0), 1], [rows, head_dim])
