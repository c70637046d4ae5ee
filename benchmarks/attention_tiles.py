"""Times the portable attention kernel on the GPU at hand, with the tiles that each kind of GPU would choose.

python benchmarks/attention_tiles.py [--head-dims 128 256] [--kinds A100 "99 KiB"] [--seconds 2]

A GPU runs another's tiles with its own instructions. On Hopper, DISABLE_MMA_V3=1 has Triton use Ampere's.
"""

import argparse
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor
from triton import OutOfResources

from recbench.kernels import JaggedMask, TritonAttention, triton_attention
from recbench.kernels.triton_attention import TILES
from recbench.micro.timer import time_ms

SEQUENCES, TOKENS, HEADS = 8, 4096, 4
GPU = torch.device("cuda")


def both_passes(inputs: list[Tensor], d_out: Tensor, mask: JaggedMask) -> None:
    torch.autograd.grad(TritonAttention(portable=True)(*inputs, mask, 1 / TOKENS), inputs, d_out)


def sustained_ms(step: Callable[[], None], seconds: float) -> float:
    """A GPU slows down at its power limit. So the load lasts that long, and only its second half is timed."""
    step()
    steps = max(1, round(500 * seconds / time_ms(step, 2, GPU)))
    time_ms(step, steps, GPU)
    return time_ms(step, steps, GPU)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--head-dims", type=int, nargs="+", choices=list(TILES["A100"].by_head_dim), default=[256])
    parser.add_argument("--kinds", nargs="+", choices=list(TILES), default=list(TILES))
    parser.add_argument("--seconds", type=float, default=2.0, help="of load, for each figure")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")

    offsets = torch.arange(SEQUENCES + 1, device=GPU) * TOKENS
    mask = JaggedMask(offsets, offsets.new_zeros(SEQUENCES), [TOKENS] * SEQUENCES)
    print(f"{torch.cuda.get_device_name()}: forward and backward, causal, {SEQUENCES} × {TOKENS:,} tokens")
    for head_dim in arguments.head_dims:
        for kind in arguments.kinds:
            dtype = torch.float32 if kind == "float32" else torch.bfloat16
            *inputs, d_out = torch.randn(4, SEQUENCES * TOKENS, HEADS, head_dim, dtype=dtype, device=GPU)
            step = partial(both_passes, [x.requires_grad_() for x in inputs], d_out, mask)
            with patch.object(triton_attention, "choose_tiles", lambda *_, kind=kind: TILES[kind]):
                try:
                    result = f"{sustained_ms(step, arguments.seconds):7.2f} ms"
                except OutOfResources:
                    result = "too large for this GPU"
            print(f"{HEADS} × {head_dim:<4} {kind:8} {result}")


if __name__ == "__main__":
    main()
