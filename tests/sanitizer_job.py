"""Launches a part of the kernels on ragged shapes, for compute-sanitizer to watch.

python tests/sanitizer_job.py PART BUILD
"""

import re
import sys
from unittest.mock import patch

import torch
from launches import ProductsOnTheHost, add_block, attend, attend_rows, embed, train
from triton.backends.nvidia.compiler import CUDABackend

from recbench.kernels import JaggedMask, TritonAttention, triton_attention
from recbench.kernels.devices import has_fp8
from recbench.kernels.hopper import product

# racecheck misses races through stmatrix. Plain accesses to the same bytes shuffle the values, but show them.
PLAIN_ACCESSES = {r"\b(st|ld)matrix\S*\.x4\S*": r"\1.shared.v4.b32"}
BUILDS = {"shipped": {}, "plain": PLAIN_ACCESSES, "racy": PLAIN_ACCESSES | {r"bar\.sync\s+0, 128;": ""}}


def narrow_heads():
    yield from train(TritonAttention(), 64, width=72)
    yield from train(TritonAttention(), 128, width=256, selective=True)
    yield from train(TritonAttention(), 128, width=256, meta=True)


def wide_heads():
    yield from train(TritonAttention(), 256, width=256, selective=True)
    yield from train(TritonAttention(), 256, width=256, fp8=True)


def ring():
    for head_dim in (64, 128, 256):
        yield from add_block(TritonAttention(), head_dim)


def portable():
    yield from attend(TritonAttention(portable=True), 64, spare=50)
    with patch.object(triton_attention, "choose_tiles", lambda *_: triton_attention.TILES["99 KiB"]):
        yield from attend(TritonAttention(portable=True), 256)
        yield from add_block(TritonAttention(portable=True), 64)
    yield from attend_rows(256)
    yield from embed(72)


def last_layer():
    yield from train(TritonAttention(), 24, width=72, scored=True, selective=True)
    yield from train(TritonAttention(), 24, width=72, scored=True, meta=True)
    if has_fp8(torch.device("cuda")):
        yield from train(TritonAttention(), 24, width=80, scored=True, meta=True, fp8=True)


def tables():
    from test_table_kernels import CASES, compare_streams

    for case in ("tight", "expiry", "host", "cached", "static"):
        compare_streams("cuda", *CASES[case], count=80, steps=4)
    return []


def one_tile():
    """For the racy build. Without barriers, a queue that wraps could hang."""
    x = torch.randn(64, 1, 128).bfloat16().cuda()
    TritonAttention()(x, x, x, JaggedMask(torch.tensor([0, 64]).cuda(), torch.tensor([0]).cuda(), [64]), 1.0).cpu()
    return []


def rewrite_hopper_kernels(replacements):
    make_ptx = CUDABackend.make_ptx

    def rewritten(*args):
        ptx = make_ptx(*args)
        if re.search(r"\.entry (attend|key_gradients|query_gradients|product)\(", ptx):
            for pattern, replacement in replacements.items():
                ptx = re.sub(pattern, replacement, ptx)
        return ptx

    CUDABackend.make_ptx = rewritten


PARTS = {part.__name__: part for part in (narrow_heads, wide_heads, ring, portable, last_layer, tables, one_tile)}

if __name__ == "__main__":
    part, build = sys.argv[1:]
    rewrite_hopper_kernels(BUILDS[build])
    # With so few programs, each stores one tile while it multiplies the next.
    with ProductsOnTheHost(), patch.object(product, "multiprocessors", lambda _: 3):
        for result in PARTS[part]():
            assert result.cpu().isfinite().all()
    print("finished")
