import itertools
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from test_attention import (
    MASKS,
    RAGGED,
    TOLERANCES,
    assert_matches_reference,
    assert_padding_changes_nothing,
    make_mask,
    pad_mask,
    results,
)
from triton_tools import compile_for_an_h100, poisoned_memory  # noqa: F401

from recbench.kernels import ReferenceAttention, TritonAttention
from recbench.kernels.schedule import BlockSizes, backward_plan, query_tiles

HEADS = 2


def on_hopper(test):
    other = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9
    return pytest.mark.gpu(pytest.mark.skipif(other, reason="needs a Hopper GPU")(test))


def pairs_by_queries(tiles, sizes):
    """(sequence, head, block of queries, block of keys), each with its slot."""
    return [
        ((sequence, head, first // sizes.queries + half, block), slots + block)
        for _, _, sequence, head, first, *halves in tiles.tolist()
        for half, (low, high, slots) in enumerate([halves[:3], halves[3:]])
        for block in range(low, high)
    ]


def pairs_by_keys(tiles, slots, sizes):
    return [
        ((sequence, head, block, first // sizes.keys), slots[start + block] + first // sizes.keys)
        for _, _, sequence, head, first, lead, low, high, start in tiles.tolist()
        for block in [*range(lead), *range(low, high)]
    ]


@settings(max_examples=200)
@given(
    lengths=st.lists(st.integers(0, 50), min_size=1, max_size=5).filter(any),
    context=st.integers(0, 12),
    window=st.none() | st.integers(0, 30),
    sizes=st.sampled_from([BlockSizes(4, 4), BlockSizes(4, 8), BlockSizes(8, 4)]),
    slot_limit=st.integers(1, 200),
    stripes=st.integers(1, 3),
)
def test_schedules_visit_just_the_blocks_that_are_seen(lengths, context, window, sizes, slot_limit, stripes):
    mask = make_mask(lengths, context=context, window=window)
    seen = mask.dense(torch.arange(len(lengths)), max(lengths)).nonzero().tolist()
    rows = [(s, i // stripes, j // stripes) for s, i, j in seen]  # From the sequence's first in each token's stripe.
    needed = sorted({(s, head, i // sizes.queries, j // sizes.keys) for s, i, j in rows for head in range(HEADS)})
    spans = sizes.times(stripes)
    assert sorted(pair for pair, _ in pairs_by_queries(query_tiles(mask, HEADS, spans), spans)) == needed

    with patch("recbench.kernels.schedule.WORKSPACE_BYTES", slot_limit * 2 * sizes.queries * sizes.keys):
        plan, visited = backward_plan(mask, HEADS, sizes, stripes), []
    for by_keys, by_queries in plan.rounds:
        written = sorted(pairs_by_keys(plan.key_tiles[by_keys], plan.slots.tolist(), spans))
        assert written == sorted(pairs_by_queries(plan.query_tiles[by_queries], spans))
        assert sorted(slot for _, slot in written) == list(range(len(written)))
        assert len(written) <= plan.slot_count
        assert len(written) <= slot_limit or len({pair[:2] for pair, _ in written}) == 1
        visited += [pair for pair, _ in written]
    assert sorted(visited) == needed


@settings(max_examples=200)
@given(
    lengths=st.lists(st.integers(0, 50), min_size=1, max_size=5),
    context=st.integers(0, 12),
    window=st.none() | st.integers(0, 30),
    sizes=st.sampled_from([BlockSizes(4, 4), BlockSizes(4, 8), BlockSizes(8, 4)]),
    slot_limit=st.integers(1, 1000),
    spare=st.integers(0, 9),
)
def test_padded_schedules_add_only_tiles_that_store_nothing(lengths, context, window, sizes, slot_limit, spare):
    def apart(tiles):
        is_spare = tiles[:, 1] == 0
        assert (tiles[:, 2] < len(lengths)).all()
        return tiles[~is_spare], tiles[is_spare]

    mask = make_mask(lengths, context=context, window=window)
    needed = pairs_by_queries(query_tiles(mask, HEADS, sizes), sizes) if any(lengths) else []
    needed = sorted(pair for pair, _ in needed)
    mask = pad_mask(mask, sum(lengths) + spare, max(lengths) + spare)
    real, rest = apart(query_tiles(mask, HEADS, sizes))
    assert sorted(pair for pair, _ in pairs_by_queries(real, sizes)) == needed
    assert rest[:, 4:].unique(dim=0).tolist() == [[0, 0, 1, 0, 0, 0, 0]]  # As for a sequence of one token.

    with patch("recbench.kernels.schedule.WORKSPACE_BYTES", slot_limit * 2 * sizes.queries * sizes.keys):
        plan, visited = backward_plan(mask, HEADS, sizes), []
    assert plan.slot_count <= slot_limit or len(plan.rounds) == HEADS
    for by_keys, by_queries in plan.rounds:
        written, lost = (sorted(pairs_by_keys(x, plan.slots.tolist(), sizes)) for x in apart(plan.key_tiles[by_keys]))
        read, ignored = (sorted(pairs_by_queries(x, sizes)) for x in apart(plan.query_tiles[by_queries]))
        assert written == read
        assert sorted(slot for _, slot in written) == list(range(len(written)))
        assert {(*pair[2:], slot) for pair, slot in lost + ignored} == {(0, 0, len(written))}
        assert len(lost) == len(apart(plan.key_tiles[by_keys])[1])
        assert len(written) < plan.slot_count
        visited += [pair for pair, _ in written]
    assert sorted(visited) == needed


@pytest.mark.parametrize("padded", [False, True])
def test_tiles_of_a_zipf_batch_end_together(padded, monkeypatch):
    monkeypatch.setattr("recbench.kernels.schedule.multiprocessors", lambda _: 132)
    lengths = (2 * np.random.default_rng(0).zipf(1.2, 32).clip(max=4096) + 3).tolist()
    mask = make_mask(lengths, context=3)
    tiles = query_tiles(pad_mask(mask, sum(lengths) + 5000, 8195) if padded else mask, 4, BlockSizes(64, 64)).numpy()
    ends = np.zeros(132)
    for work in tiles[:, [6, 9]].max(axis=1) - tiles[:, 5]:
        ends[ends.argmin()] += work
    assert ends.max() < 1.01 * ends.mean()


@pytest.mark.slow
def test_the_kernels_compile_for_an_h100():
    kernels = {"attend", "key_gradients", "query_gradients", "attention_pass", "clear_padding"}
    assert compile_for_an_h100("attention") == kernels


@on_hopper
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("head_dim", [16, 32, 50, 128, 256])
def test_kernels_match_reference(head_dim, dtype):
    assert TritonAttention().describe(torch.device("cuda"), dtype)["attention_path"] == "hopper"
    beyond_a_tile = [{"context": 300, "window": 200}, {"targets": 600, "target_group": 150}, {"window": 2**62}]
    for rules in [*MASKS.values(), *beyond_a_tile]:
        mask = make_mask(RAGGED, "cuda", **rules)
        assert_matches_reference(TritonAttention(), mask, 4, head_dim, dtype, TOLERANCES[dtype])


@on_hopper
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("head_dim", [128, 256])
def test_results_are_the_same_whatever_the_workspace(head_dim, monkeypatch):
    lengths = [3000, 5, 2049, 0, 700, *range(300)]
    qkv = torch.randn(sum(lengths), 3, 4, head_dim, device="cuda", dtype=torch.bfloat16)
    d_out = torch.randn_like(qkv[:, 0])
    assert_matches_reference(TritonAttention(), make_mask(lengths, "cuda", context=3), 4, head_dim, qkv.dtype, 1e-2)
    expected = results(TritonAttention(), qkv, d_out, make_mask(lengths, "cuda", context=3))
    monkeypatch.setattr("recbench.kernels.schedule.WORKSPACE_BYTES", 2**23)
    actual = results(TritonAttention(), qkv, d_out, make_mask(lengths, "cuda", context=3))
    assert all(map(torch.equal, actual, expected))


@on_hopper
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("workspace", [2**20, 2**30])
def test_padding_changes_nothing(head_dim, workspace, monkeypatch):
    monkeypatch.setattr("recbench.kernels.schedule.WORKSPACE_BYTES", workspace)
    for name, spare in ("causal", 0), ("everything", 777):
        mask = make_mask(RAGGED, "cuda", **MASKS[name])
        assert_padding_changes_nothing(TritonAttention(), mask, spare, 4, head_dim, torch.bfloat16)


def gradients_in_place(uvqk, d_out, mask, silu, fp8=()):
    """The gradient of V, Q and K in a buffer like `uvqk`, whose other columns must stay NaN, and its sums."""
    from recbench.kernels.hopper.launch import gradients_into

    vqk, d_uvqk = uvqk[:, 1:], torch.full_like(uvqk, torch.nan, dtype=torch.float8_e5m2 if fp8 else None)
    v, q, k = (F.silu(vqk) if silu else vqk).unbind(1)
    sums = gradients_into(q, k, v, d_out, mask, q.shape[-1] ** -0.5, 0.1, d_uvqk[:, 1:], vqk if silu else None, *fp8)
    assert d_uvqk[:, 0].half().isnan().all()
    return d_uvqk[:, 1:], sums


@on_hopper
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("silu", [False, True])
@pytest.mark.parametrize("head_dim", [128, 256])
def test_gradients_in_place_and_their_sums(head_dim, silu, monkeypatch):
    monkeypatch.setattr("recbench.kernels.schedule.WORKSPACE_BYTES", 2**23)
    tokens, spare = sum(RAGGED), 777
    uvqk = torch.randn(tokens + spare, 4, 4, head_dim, device="cuda", dtype=torch.bfloat16)
    d_out = torch.randn_like(uvqk[:, 0])
    for name in "causal", "long-context", "everything":
        mask = make_mask(RAGGED, "cuda", **MASKS[name])
        exact = uvqk[:tokens, 1:].double().requires_grad_()
        v, q, k = (F.silu(exact) if silu else exact).unbind(1)
        ReferenceAttention()(q, k, v, mask, 0.1).backward(d_out[:tokens].double())
        found, sums = gradients_in_place(uvqk[:tokens], d_out[:tokens], mask, silu)
        for part, wanted in zip(found.unbind(1), exact.grad.unbind(1), strict=True):
            assert (part - wanted).norm() < TOLERANCES[uvqk.dtype] * wanted.norm()
        torch.testing.assert_close(sums, found.double().sum(0).float(), rtol=1e-5, atol=1e-3)

        padded, padded_sums = gradients_in_place(uvqk, d_out, pad_mask(mask, len(uvqk), max(RAGGED)), silu)
        assert torch.equal(padded[:tokens], found)
        assert not padded[tokens:].any()
        torch.testing.assert_close(padded_sums, sums, rtol=1e-5, atol=1e-3)


@on_hopper
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(("head_dim", "silu"), [(128, False), (256, True)])
def test_gradients_in_fp8_are_the_16_bit_ones_scaled_and_saturated(head_dim, silu):
    uvqk = torch.randn(sum(RAGGED) + 777, 4, 4, head_dim, device="cuda", dtype=torch.bfloat16)
    d_out, most = torch.randn_like(uvqk[:, 0]), torch.finfo(torch.float8_e5m2).max
    mask = pad_mask(make_mask(RAGGED, "cuda", context=3), len(uvqk), max(RAGGED))
    wanted, wanted_sums = gradients_in_place(uvqk, d_out, mask, silu)
    largest = wanted.float().abs().max()
    factor, peak = 2 * most / largest, torch.zeros_like(largest)
    found, sums = gradients_in_place(uvqk, d_out, mask, silu, (factor, peak))
    assert torch.equal(found.float(), (wanted.float() * factor).clamp(-most, most).to(found.dtype).float())
    assert torch.equal(sums, wanted_sums)
    assert peak == largest


@on_hopper
@pytest.mark.parametrize("epilogue", ["silu", "residual"])
@pytest.mark.parametrize(
    ("inputs", "dtype"),
    [(16, torch.bfloat16), (336, torch.float16), (1536, torch.bfloat16), (1024, torch.float8_e4m3fn)],
    ids=str,
)
def test_a_product_matches_float64_however_its_tiles_are_dealt(inputs, dtype, epilogue):
    from recbench.kernels.hopper import product

    torch.manual_seed(0)
    tokens, outputs, first, half = 901, 768, 256, dtype if dtype.itemsize == 2 else torch.bfloat16
    x, weight = (torch.randn(rows, inputs, device="cuda").to(dtype) for rows in (tokens, outputs))
    added = (inputs**0.5 * torch.randn(*[tokens] * (epilogue == "residual"), outputs, device="cuda")).to(half)
    inverses = (None, None) if dtype == half else tuple(torch.tensor(each, device="cuda") for each in (0.25, 2.0))
    exact = x.double() @ weight.double().T * (1 if dtype == half else 0.5) + added.double()

    def multiply(programs):
        out = torch.full((tokens + 1, outputs), torch.nan, device="cuda", dtype=half)
        activated = out[:, first:].clone()
        options = {"residual": added} if epilogue == "residual" else {"bias": added, "activated": activated[:-1]}
        with patch.object(product, "multiprocessors", lambda _: programs):
            product.multiply(x, weight, out[:-1], inverses, **options)
        assert torch.cat([out[-1], activated[-1]]).isnan().all()
        return [out[:-1]] if epilogue == "residual" else [out[:-1], activated[:-1]]

    one_tile_each = multiply(1000)
    for found, wanted in zip(one_tile_each, (exact, F.silu(exact[:, first:])), strict=False):
        assert (found - wanted).abs().max() < 8e-3 * wanted.abs().max()
    for programs in (1, 5):
        torch.testing.assert_close(multiply(programs), one_tile_each, rtol=0, atol=0)


@on_hopper
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_nothing_leaks_through_the_mask(head_dim):
    qkv = torch.randn(300, 3, 4, head_dim, device="cuda", dtype=torch.bfloat16)
    d_out = torch.randn_like(qkv[:, 0])
    d_out[100:] = 0
    _, *gradients = results(TritonAttention(), qkv, d_out, make_mask([200, 100], "cuda"))
    assert all(gradient[:100].any() and not gradient[100:].any() for gradient in gradients)


@on_hopper
def test_no_batch_or_mask_compiles_anew(monkeypatch):
    from triton import knobs

    def train(lengths, **rules):
        qkv = torch.randn(sum(lengths), 3, 4, 256, device="cuda", dtype=torch.bfloat16)
        results(TritonAttention(), qkv, qkv[:, 0], make_mask(lengths, "cuda", **rules))

    train([100])
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **what: compiled.append(what["repr"]))
    for lengths, rules in itertools.product([[1], [16] * 16, [17, 5000]], MASKS.values()):
        train(lengths, **rules)
    assert compiled == []


@pytest.mark.gpu(alone=True)
@pytest.mark.parametrize("portable", [False, True])
def test_a_batch_past_2_to_the_31_elements(portable):
    lengths = [512] * 4100 + [300]
    x = torch.randn(sum(lengths), 4, 256, device="cuda", dtype=torch.bfloat16)
    assert x[:-300].numel() > 2**31

    def last_rows(x, lengths):
        q, k, v = (x.detach().requires_grad_() for _ in "qkv")
        out = TritonAttention(portable)(q, k, v, make_mask(lengths, "cuda"), 0.1)
        return [each[-300:].clone() for each in (out, *torch.autograd.grad(out, (q, k, v), x))]

    assert all(map(torch.equal, last_rows(x, lengths), last_rows(x[-300:], [300])))
    del x
    torch.cuda.empty_cache()


@on_hopper
@pytest.mark.gpu(alone=True)
def test_gradients_in_place_past_2_to_the_31_elements():
    lengths = [512] * 1025 + [300]
    uvqk = torch.randn(sum(lengths), 4, 4, 256, device="cuda", dtype=torch.bfloat16)
    assert uvqk[:-300].numel() > 2**31
    among_many, _ = gradients_in_place(uvqk, uvqk[:, 0], make_mask(lengths, "cuda"), silu=True)
    alone, _ = gradients_in_place(uvqk[-300:], uvqk[-300:, 0], make_mask([300], "cuda"), silu=True)
    assert torch.equal(among_many[-300:], alone)
    del uvqk, among_many
    torch.cuda.empty_cache()
