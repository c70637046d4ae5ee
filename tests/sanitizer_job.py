"""Launches every attention and layer kernel on ragged shapes, for compute-sanitizer to watch."""

import re
import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.nvidia.compiler import CUDABackend

from recbench.kernels import FusedOps, JaggedMask, TritonAttention
from recbench.kernels.layer import Exchange, LayerSettings, LayerWeights

LENGTHS, HEADS, WIDTH = [0, 1, 300, 64, 129], 2, 72
# racecheck misses races through stmatrix. Plain accesses to the same bytes shuffle the values, but show them.
PLAIN_ACCESSES = {r"\b(st|ld)matrix\S*\.x4\S*": r"\1.shared.v4.b32"}
BUILDS = {"shipped": {}, "plain": PLAIN_ACCESSES, "racy": PLAIN_ACCESSES | {r"bar\.sync\s+0, 128;": ""}}


class ProductsOnTheHost(TorchDispatchMode):
    """cuBLAS's kernels crash racecheck, and are not ours to check."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket not in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
            return op(*args, **kwargs or {})
        result = op(*(each.cpu() for each in args))
        return args[0].copy_(result) if op.overloadpacket is torch.ops.aten.addmm_ else result.cuda()


def train(attention, head_dim, selective):
    inner, ops = HEADS * head_dim, FusedOps()
    offsets = torch.tensor([0, *LENGTHS]).cumsum(0).cuda()
    mask = JaggedMask(offsets, torch.tensor([0, 0, 9, 9, 9]).cuda(), LENGTHS, context=3, window=200, target_group=2)
    shapes = [WIDTH], [WIDTH], [4 * inner, WIDTH], [4 * inner], [inner], [inner], [WIDTH, inner]
    weights = LayerWeights(*(torch.randn(shape).div(8).cuda().requires_grad_() for shape in shapes))
    settings = LayerSettings(HEADS, 1e-5, 0.2, selective, Exchange())
    x = torch.randn(sum(LENGTHS), WIDTH).bfloat16().cuda().requires_grad_()
    projection = ops.project(x, weights, settings)
    with projection.saving:
        attended = attention(projection.q, projection.k, projection.v, mask, 0.1)
    out = ops.output(attended.flatten(1), projection, weights, settings)
    out.backward(out.detach())
    assert x.grad.cpu().isfinite().all()


def rewrite_hopper_kernels(replacements):
    make_ptx = CUDABackend.make_ptx

    def rewritten(*args):
        ptx = make_ptx(*args)
        if re.search(r"\.entry (attend|key_gradients|query_gradients)\(", ptx):
            for pattern, replacement in replacements.items():
                ptx = re.sub(pattern, replacement, ptx)
        return ptx

    CUDABackend.make_ptx = rewritten


def run_every_kernel():
    with ProductsOnTheHost():
        train(TritonAttention(), 64, selective=False)
        train(TritonAttention(portable=True), 64, selective=True)
        train(TritonAttention(), 128, selective=True)
        train(TritonAttention(), 256, selective=True)


def run_one_tile():
    x = torch.randn(64, 1, 128).bfloat16().cuda()
    TritonAttention()(x, x, x, JaggedMask(torch.tensor([0, 64]).cuda(), torch.tensor([0]).cuda(), [64]), 1.0).cpu()


if __name__ == "__main__":
    build = sys.argv[1]
    rewrite_hopper_kernels(BUILDS[build])
    (run_one_tile if build == "racy" else run_every_kernel)()  # Without barriers, a queue that wraps could hang.
    print("finished")
