"""Times the attention kernel, beside cuDNN's softmax attention as a yardstick in the same process."""

import argparse
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from recbench.errors import UsageError
from recbench.kernels import JaggedMask, TritonAttention


def time_ms(attention: Callable[..., Tensor], shape: tuple[int, ...]) -> tuple[float, float, float]:
    """Medians of the forward pass, the backward pass, and both together, on random bf16 inputs."""
    from triton.testing import do_bench

    q, k, v, d_out = (torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(4))
    out = attention(q, k, v)
    forward, backward, both = (
        do_bench(run, warmup=100, rep=500, return_mode="median")
        for run in (
            lambda: attention(q, k, v),
            lambda: torch.autograd.grad(out, (q, k, v), d_out, retain_graph=True),
            lambda: torch.autograd.grad(attention(q, k, v), (q, k, v), d_out),
        )
    )
    return forward, backward, both


def cudnn_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--head-dim", type=int, default=256)
    args = parser.parse_args()
    batch, length, heads, head_dim = args.batch, args.length, args.heads, args.head_dim
    ours = TritonAttention()
    try:
        ours.check(torch.device("cuda" if torch.cuda.is_available() else "cpu"), head_dim)
    except UsageError as error:
        parser.error(str(error))

    offsets = torch.arange(batch + 1, device="cuda") * length
    mask = JaggedMask(offsets, torch.zeros_like(offsets[1:]), [length] * batch)
    times = {
        "recbench": time_ms(lambda q, k, v: ours(q, k, v, mask, 1 / length), (batch * length, heads, head_dim)),
        "cuDNN": time_ms(cudnn_attention, (batch, heads, length, head_dim)),
    }
    print(f"{torch.cuda.get_device_name()}, bf16, causal, {batch} × {length} tokens, {heads} × {head_dim}")
    print(f"{'ms':10}{'forward':>10}{'backward':>10}{'both':>10}")
    for name, row in times.items():
        print(f"{name:10}" + "".join(f"{ms:10.2f}" for ms in row))


if __name__ == "__main__":
    main()
