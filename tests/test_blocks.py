"""All the blocks of a striped batch add up to its attention."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from test_attention import MASKS, make_mask, results
from test_hopper import on_hopper
from triton_tools import KERNEL_DEVICE, poisoned_memory, quick_interpreter  # noqa: F401

from recbench.kernels import ReferenceAttention, TritonAttention
from recbench.kernels.blocks import (
    Block,
    FlashSoftmaxBlocks,
    PlainHSTUBlocks,
    PlainSoftmaxBlocks,
    TritonHSTUBlocks,
    buckets,
    zero_total,
)
from recbench.parallel.config import ContextParallel
from recbench.parallel.ring import RingAttention, RingHooks
from recbench.planning.fake_ops import FakeMesh

RAGGED = [1, 0, 131, 2, 5, 0, 64, 1]  # 204 tokens: a multiple of 2, 3 and 4.
LONG = [1, 0, 1500, 2, 5, 0, 777, 1, 1, 1, 256, 1024]  # A multiple of 4 and 8.


def softmax_attention(q, k, v, mask, _):
    outputs = []
    for index, parts in enumerate(zip(*(x.split(mask.lengths) for x in (q, k, v)), strict=True)):
        sees = mask.dense(torch.tensor([index], device=q.device), len(parts[0]))
        outputs.append(F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in parts), sees).transpose(0, 1))
    return torch.cat(outputs)


def added_up(kernel, qkv, d_out, mask, stripes):
    q, k, v, d_out = ([x[at::stripes].contiguous() for at in range(stripes)] for x in (*qkv.unbind(1), d_out))
    blocks = [Block(mask, 0.1, stripes, *pair) for pair in itertools.product(range(stripes), repeat=2)]
    totals = [kernel.new_totals(x) for x in q]
    dq, dk, dv = ([zero_total(x) for x in q] for _ in range(3))
    for block in blocks:
        i, j = block[-2:]
        kernel.forward(block, q[i], k[j], v[j], totals[i])
    for block in blocks:
        i, j = block[-2:]
        kept = [totals[i][0].to(qkv.dtype), totals[i][1]] if kernel.needs_output else []
        kernel.backward(block, [q[i], d_out[i], *kept], k[j], v[j], [dq[i], dk[j], dv[j]])
    return [torch.stack(parts, dim=1).flatten(0, 1) for parts in ([each[0] for each in totals], dq, dk, dv)]


def assert_adds_up(kernel, mask, stripes, head_dim, dtype, tolerance):
    torch.manual_seed(0)
    inputs = torch.randn(sum(mask.lengths), 4, 2, head_dim, device=mask.offsets.device).to(dtype)
    reference = softmax_attention if kernel.needs_output else ReferenceAttention()
    expected = results(reference, inputs[:, :3].double(), inputs[:, 3].double(), mask)
    for found, wanted in zip(added_up(kernel, inputs[:, :3], inputs[:, 3], mask, stripes), expected, strict=True):
        assert (found - wanted).norm() / wanted.norm().clamp(min=1e-2) < tolerance


@pytest.mark.parametrize("kernel", [PlainHSTUBlocks, PlainSoftmaxBlocks])
@pytest.mark.parametrize("rules", MASKS)
def test_plain_blocks(kernel, rules):
    for stripes in (1, 3, 4):
        assert_adds_up(kernel(), make_mask(RAGGED, **MASKS[rules]), stripes, 5, torch.float64, 1e-12)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_interpreter")
@pytest.mark.parametrize(("rules", "stripes", "head_dim"), [("everything", 2, 16), ("long-context", 3, 12)])
def test_triton_blocks(rules, stripes, head_dim):
    mask = make_mask([1, 0, 197, 2, 4], KERNEL_DEVICE, **MASKS[rules])
    assert_adds_up(TritonHSTUBlocks(), mask, stripes, head_dim, torch.float32, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rules", "stripes", "head_dim"),
    [("causal", 2, 256), ("context", 8, 64), ("groups", 4, 128), ("window", 2, 32), ("everything", 4, 48)],
)
def test_portable_blocks_in_bf16(rules, stripes, head_dim):
    mask = make_mask(LONG, "cuda", **MASKS[rules])
    assert_adds_up(TritonHSTUBlocks(portable=True), mask, stripes, head_dim, torch.bfloat16, 6e-3)


@on_hopper
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(("stripes", "head_dim"), [(2, 256), (3, 128), (8, 256), (4, 48)])
def test_hopper_blocks(stripes, head_dim, monkeypatch):
    monkeypatch.setattr("recbench.kernels.schedule.WORKSPACE_BYTES", 2**20)
    assert TritonHSTUBlocks().describe(torch.device("cuda"), torch.bfloat16)["attention_path"] == "hopper"
    beyond_a_tile = [{"context": 700, "window": 200}, {"targets": 900, "target_group": 150}, {"window": 1100}]
    # Up to head dim 64, dQ comes from the portable kernel, which is compiled for each mask.
    for rules in [*MASKS.values(), *beyond_a_tile] if head_dim > 64 else [MASKS["everything"]]:
        mask = make_mask([*LONG, 2456], "cuda", **rules)
        assert_adds_up(TritonHSTUBlocks(), mask, stripes, head_dim, torch.bfloat16, 6e-3)


@pytest.mark.parametrize(
    ("portable", "dtype", "path"),
    [(False, torch.bfloat16, "hopper"), (False, torch.float32, "portable"), (True, torch.bfloat16, "portable")],
    ids=str,
)
def test_the_record_names_the_path_of_the_blocks(portable, dtype, path, monkeypatch):
    monkeypatch.setattr("recbench.kernels.blocks.is_hopper", lambda _: True)
    ring = RingAttention(TritonAttention(portable).blocks(), FakeMesh(2, 2), ContextParallel(2))
    expected = {"attention": "RingAttention", "attention_blocks": "TritonHSTUBlocks", "attention_path": path}
    assert ring.describe(torch.device("cuda"), dtype) == expected


@pytest.mark.gpu
@pytest.mark.parametrize(("lengths", "stripes"), [(LONG, 1), (LONG, 2), (LONG, 8), ([1, 3, 0, 2, 2], 4)])
def test_flash_blocks(lengths, stripes):
    assert_adds_up(FlashSoftmaxBlocks(), make_mask(lengths, "cuda"), stripes, 64, torch.bfloat16, 8e-3)


def test_stripes_balance_a_causal_mask():
    mask = make_mask([1200, 37, 400, 3, 160])
    by_rank = [
        sum(int(bucket.sees.sum()) for keys in range(12) for bucket in buckets(Block(mask, 1, 12, rank, keys)))
        for rank in range(12)
    ]
    assert sum(by_rank) == sum(length * (length + 1) // 2 for length in mask.lengths)
    assert max(by_rank) / (sum(by_rank) / 12) < 1.02


@pytest.mark.parametrize("split", ["1x8", "2x4", "4x2", "8x1"])
def test_every_hop_of_a_pass_but_the_last_has_a_block_to_hide_behind(split):
    class Order(RingHooks):
        def __init__(self):
            self.blocks, self.blocks_in_hops = 0, []

        def block(self, name):
            self.blocks += 1
            return super().block(name)

        def hop(self, name, ring, message):
            started = self.blocks
            return lambda: self.blocks_in_hops.append(self.blocks - started) or message

    ring = RingAttention(PlainHSTUBlocks(), FakeMesh(8, 8), ContextParallel(8, split), forward := Order())
    x, mask = torch.randn(2, 1, 4), make_mask([16])
    ring.forward(x, x, x, mask, 1)
    ring.meter = backward = Order()
    ring.backward([x, x], x, x, mask, 1)
    a, b = map(int, split.split("x"))
    for order, hops in ((forward, 2 * (a - 1) + b - 1), (backward, 2 * (a + b - 2))):
        assert order.blocks == 8
        assert len(order.blocks_in_hops) == hops
        assert min(order.blocks_in_hops[:-1]) >= 1
