import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from triton import OutOfResources
from triton_tools import KERNEL_DEVICE, poisoned_memory, quick_interpreter  # noqa: F401

from recbench.errors import UsageError
from recbench.kernels import (
    BucketedAttention,
    ChunkedAttention,
    JaggedMask,
    PaddedMask,
    ReferenceAttention,
    TritonAttention,
    triton_attention,
)
from recbench.kernels.jagged import length_buckets
from recbench.kernels.triton_attention import TILES, Tiles, Tiling

pytestmark = pytest.mark.usefixtures("quick_interpreter")

MASKS = {
    "causal": {},
    "context": {"context": 3},
    "targets": {"targets": 37},
    "groups": {"targets": 37, "target_group": 4},
    "window": {"window": 75},
    "narrow-window": {"window": 0},
    "long-context": {"context": 40, "window": 9},
    "everything": {"context": 3, "targets": 9, "target_group": 2, "window": 70},
}
RAGGED = [0, 1, 1500, 128, 0, 129, 127, 2, 700, 64, 65, 256, 257]
TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5}


def make_mask(lengths, device="cpu", targets=0, **rules):
    sizes = torch.tensor(lengths, device=device)
    offsets = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
    room = (sizes - rules.get("context", 0)).clamp(min=0)
    return JaggedMask(offsets, room.clamp(max=targets), lengths, **rules)


def pad_mask(mask, tokens, longest):
    rules = mask.context, mask.window, mask.target_group
    return PaddedMask(mask.offsets, mask.targets, *rules, tokens=tokens, longest=longest)


def use_tiles(monkeypatch, tiles):
    monkeypatch.setattr(triton_attention, "choose_tiles", lambda *_: tiles)


def results(attention, qkv, d_out, mask):
    qkv = qkv.detach().requires_grad_()
    out = attention(*qkv.unbind(1), mask, 0.1)
    out.backward(d_out)
    return out.detach(), *qkv.grad.unbind(1)


def assert_matches_reference(attention, mask, heads, head_dim, dtype, tolerance):
    torch.manual_seed(0)
    qkv = torch.randn(sum(mask.lengths), 3, heads, head_dim, device=mask.offsets.device).to(dtype)
    d_out = torch.randn_like(qkv[:, 0])
    expected = results(ReferenceAttention(), qkv.double(), d_out.double(), mask)
    actual = results(attention, qkv, d_out, mask)
    for name, got, want in zip(["out", "dq", "dk", "dv"], actual, expected, strict=True):
        assert got.dtype == dtype
        # By sequence, so that a wrong short one cannot hide among the long ones.
        for got_rows, want_rows in zip(got.split(mask.lengths), want.split(mask.lengths), strict=True):
            assert (got_rows - want_rows).norm() <= tolerance * want_rows.norm(), (name, len(got_rows))


def assert_padding_changes_nothing(attention, mask, spare, heads, head_dim, dtype):
    """The padding's inputs are random, and its results must be zeros."""
    torch.manual_seed(0)
    tokens = sum(mask.lengths)
    *inputs, d_out = torch.randn(4, tokens + spare, heads, head_dim, device=mask.offsets.device).to(dtype)
    qkv = torch.stack(inputs, dim=1)
    found = results(attention, qkv, d_out, pad_mask(mask, tokens + spare, max(mask.lengths) + 3))
    for got, want in zip(found, results(attention, qkv[:tokens], d_out[:tokens], mask), strict=True):
        torch.testing.assert_close(got[:tokens], want)
        assert not got[tokens:].any()


@given(st.integers(0, 3), st.integers(0, 6), st.integers(0, 5), st.none() | st.integers(0, 6), st.integers(1, 3))
def test_mask_follows_its_definition(context, history, targets, window, group):
    length, end = context + history + targets, context + history
    mask = make_mask([length], targets=targets, context=context, window=window, target_group=group)
    dense = mask.dense(torch.tensor([0]), length + 2)[0]

    def position(i):
        return max(i - context + 1, 0) if context else i

    for i, j in itertools.product(range(length + 2), repeat=2):
        sees = i == j or position(i) > position(j)
        if i >= end and j >= end:
            sees &= (i - end) // group == (j - end) // group
        if window is not None:
            sees &= position(i) - position(j) <= window
        sees |= i < context and j < end
        assert dense[i, j] == (sees and max(i, j) < length)


def test_reference_on_a_case_worked_by_hand():
    q, k, v = torch.tensor([[1.0, 2.0], [1.0, -1.0], [10.0, 100.0]]).view(3, 2, 1, 1)
    out = ReferenceAttention()(q, k, v, make_mask([2]), 0.5)
    assert out.flatten().tolist() == pytest.approx([0.5 * 7.31059, 0.5 * (17.61594 - 23.84058)], rel=1e-5)


@pytest.mark.parametrize("rules", MASKS.values(), ids=MASKS)
def test_bucketed_matches_reference(rules, device):
    mask = make_mask([0, 1, 130, 33, 0, 120, 30, 2, 1, 110], device, **rules)
    assert_matches_reference(BucketedAttention(), mask, 2, 5, torch.float64, 1e-12)


@pytest.mark.parametrize("rules", MASKS.values(), ids=MASKS)
def test_chunked_matches_reference(rules, device):
    mask = make_mask([0, 1, 130, 33, 0, 64, 260], device, **rules)
    assert_matches_reference(ChunkedAttention(chunk=32), mask, 2, 5, torch.float64, 1e-12)


def test_chunked_keeps_no_scores():
    q = torch.randn(512, 1, 4, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), lambda _: None):
        ChunkedAttention(chunk=100)(q, q, q, make_mask([512]), 1.0)
    assert max(saved) == q.numel()


@given(st.lists(st.integers(0, 5000), max_size=40))
def test_buckets_hold_each_sequence_once_and_pad_little(lengths):
    buckets = length_buckets(lengths)
    assert sorted(itertools.chain(*buckets)) == [index for index, length in enumerate(lengths) if length]
    for bucket in buckets:
        assert all(lengths[index] <= lengths[bucket[0]] <= 1.25 * lengths[index] for index in bucket)


@pytest.mark.parametrize("rules", MASKS.values(), ids=MASKS)
@pytest.mark.usefixtures("poisoned_memory")
def test_kernel_matches_reference(rules):
    mask = make_mask([0, 1, 170, 32, 0, 65], KERNEL_DEVICE, **rules)
    assert_matches_reference(TritonAttention(), mask, 2, 16, torch.float32, 1e-5)


@pytest.mark.skipif(KERNEL_DEVICE == "cuda", reason="each example would be compiled anew")
@settings(max_examples=20)
@given(
    lengths=st.lists(st.integers(0, 200), min_size=1, max_size=2),
    context=st.integers(0, 70),
    targets=st.integers(0, 100),
    window=st.none() | st.integers(0, 150),
    target_group=st.integers(1, 40),
    descriptors=st.booleans(),
)
def test_kernel_skips_only_blocks_that_are_masked_out(lengths, descriptors, **rules):
    with pytest.MonkeyPatch.context() as patch:
        # Owned tiles span several streamed blocks here, as they do on Hopper.
        use_tiles(patch, Tiles({16: (Tiling(64, 16, 4, 1),) * 2}, descriptors))
        assert_matches_reference(TritonAttention(), make_mask(lengths, **rules), 1, 16, torch.float32, 1e-5)


@pytest.mark.parametrize("attention", [BucketedAttention(), ChunkedAttention(32), TritonAttention()])
@pytest.mark.parametrize(("name", "spare"), [("causal", 0), ("everything", 300)])
@pytest.mark.usefixtures("poisoned_memory")
def test_padding_changes_nothing(attention, name, spare):
    mask = make_mask([0, 1, 70, 32, 0], KERNEL_DEVICE, **MASKS[name])
    assert_padding_changes_nothing(attention, mask, spare, 2, 16, torch.float32)


def test_kernel_takes_rules_beyond_32_bits():
    mask = make_mask([150, 3], KERNEL_DEVICE, targets=9, window=2**31 - 1, target_group=2**40)
    assert_matches_reference(TritonAttention(), mask, 1, 16, torch.float32, 1e-5)


def test_kernel_pads_an_odd_head_dim_exactly():
    assert_matches_reference(TritonAttention(), make_mask([40, 3], KERNEL_DEVICE), 3, 25, torch.float32, 1e-5)


@pytest.mark.parametrize(
    "attention", [ReferenceAttention(), BucketedAttention(), ChunkedAttention(), TritonAttention()]
)
def test_a_batch_without_tokens(attention):
    qkv = torch.zeros(0, 3, 2, 16, device=KERNEL_DEVICE)
    for result in results(attention, qkv, qkv[:, 0], make_mask([0, 0], KERNEL_DEVICE)):
        assert result.shape == (0, 2, 16)


@pytest.mark.gpu
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(
    ("name", "head_dim", "dtype"),
    [(name, 256, torch.bfloat16) for name in ("causal", "long-context", "everything")]
    + [("everything", head_dim, torch.bfloat16) for head_dim in (16, 50, 128)]
    + [("everything", 32, torch.float16), ("everything", 256, torch.float32)],
)
def test_portable_kernel_matches_reference_at_full_size(name, head_dim, dtype):
    mask = make_mask(RAGGED, "cuda", **MASKS[name])
    assert_matches_reference(TritonAttention(portable=True), mask, 4, head_dim, dtype, TOLERANCES[dtype])


@pytest.mark.gpu
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("head_dim", [16, 32, 64, 128, 256])
@pytest.mark.parametrize("kind", TILES)
def test_the_tiles_of_every_kind_of_gpu_match_reference(kind, head_dim, monkeypatch):
    use_tiles(monkeypatch, TILES[kind])
    dtype, mask = (
        torch.float32 if kind == "float32" else torch.bfloat16,
        make_mask(RAGGED, "cuda", **MASKS["everything"]),
    )
    try:
        assert_matches_reference(TritonAttention(portable=True), mask, 4, head_dim, dtype, TOLERANCES[dtype])
    except OutOfResources:
        monkeypatch.undo()
        assert triton_attention.choose_tiles(mask.offsets.device, dtype) is not TILES[kind]
        pytest.skip("they are too large for this GPU")


@pytest.mark.parametrize(("head_dim", "dtype", "named"), [(16, torch.float64, "float64"), (320, torch.float32, "320")])
def test_kernel_refuses_what_it_cannot_take(head_dim, dtype, named):
    q = torch.zeros(1, 1, head_dim, dtype=dtype)
    with pytest.raises(UsageError, match=f"not (torch.)?{named}"):
        TritonAttention()(q, q, q, make_mask([1]), 1.0)


def test_kernel_is_refused_on_cpu():
    with pytest.raises(UsageError, match=r"needs a CUDA device.*BucketedAttention"):
        TritonAttention().check(torch.device("cpu"), 64)
