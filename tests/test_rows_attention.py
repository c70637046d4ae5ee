"""`Attention.of_rows`, against those rows of the whole attention in float64."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_attention import MASKS, RAGGED, TOLERANCES, make_mask, pad_mask
from test_embed import no_compiling
from torch.utils.flop_counter import FlopCounterMode
from triton_tools import KERNEL_DEVICE, poisoned_memory, quick_interpreter  # noqa: F401

from recbench.counts import counting
from recbench.kernels import BucketedAttention, ChunkedAttention, ReferenceAttention, TritonAttention

pytestmark = pytest.mark.usefixtures("quick_interpreter", "poisoned_memory")

PLAIN = {"reference": ReferenceAttention(), "bucketed": BucketedAttention(), "chunked": ChunkedAttention(4)}
ALL = PLAIN | {"triton": TritonAttention()}


def make_rows(lengths, counts):
    """That many random tokens of each sequence, with its last among them. They are shuffled, and may repeat."""
    torch.manual_seed(0)
    rows, start = [torch.zeros(0, dtype=torch.long)], 0
    for length, count in zip(lengths, counts, strict=True):
        if length and count:
            rows += [start + torch.randint(length, (count - 1,)), torch.tensor([start + length - 1])]
        start += length
    rows = torch.cat(rows)
    return rows[torch.randperm(len(rows))].to(KERNEL_DEVICE)


def make_inputs(tokens, rows, heads, head_dim, dtype):
    q, d_out = torch.randn(2, len(rows), heads, head_dim, device=rows.device).to(dtype)
    return q, torch.randn(tokens, 2, heads, head_dim, device=rows.device).to(dtype), d_out


def results(of_rows, q, vk, d_out, rows, mask):
    q, v, k = (x.detach().requires_grad_() for x in (q, *vk.unbind(1)))
    out = of_rows(q, k, v, rows, mask, 0.1)
    return out.detach(), *torch.autograd.grad(out, (q, k, v), d_out)


def by_definition(q, k, v, rows, mask, scale):
    """Each query by itself, with its row of the whole mask."""
    sees = torch.block_diag(*(mask.dense(rows.new_tensor([n]), size)[0] for n, size in enumerate(mask.lengths)))
    sees = torch.nn.functional.pad(sees, (0, len(k) - len(sees)) * 2)[rows]
    scores = torch.einsum("ihd,jhd->hij", q, k) * q.shape[-1] ** -0.5
    return torch.einsum("hij,jhd->ihd", torch.nn.functional.silu(scores) * sees, v) * scale


def assert_matches_definition(of_rows, mask, rows, heads, head_dim, dtype, padding=None):
    tokens = sum(mask.lengths) + (padding or 0)
    inputs = make_inputs(tokens, rows, heads, head_dim, dtype)
    given = mask if padding is None else pad_mask(mask, tokens, max(mask.lengths) + 3)
    expected = results(by_definition, *(x.double() for x in inputs), rows, mask)
    of_token = torch.searchsorted(mask.offsets, torch.arange(tokens, device=rows.device), right=True)
    owners = {"out": of_token[rows], "dq": of_token[rows], "dk": of_token, "dv": of_token}
    for (name, owner), got, want in zip(owners.items(), results(of_rows, *inputs, rows, given), expected, strict=True):
        assert (got.dtype, got.shape) == (dtype, want.shape)
        # By sequence, so that a wrong short one cannot hide among the long ones. The padding must be exactly zero.
        for sequence in owner.unique():
            own = owner == sequence
            assert (got[own] - want[own]).norm() <= TOLERANCES[dtype] * want[own].norm(), (name, sequence)


@pytest.fixture
def short_spans(monkeypatch):
    """So that a short sequence has several."""
    monkeypatch.setattr("recbench.kernels.triton_rows_attention._span", lambda *_: 128)


@pytest.mark.parametrize("rules", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("attention", PLAIN.values(), ids=PLAIN)
def test_plain_matches_definition(attention, rules):
    lengths = [0, 1, 170, 32, 0, 65, 50, 0]
    rows = make_rows(lengths, [0, 2, 90, 0, 0, 1, 16, 0])
    assert_matches_definition(attention.of_rows, make_mask(lengths, KERNEL_DEVICE, **rules), rows, 2, 5, torch.float32)


@pytest.mark.parametrize("name", ["causal", "groups", "long-context", "everything"])
@pytest.mark.usefixtures("short_spans")
def test_kernel_matches_definition(name):
    mask = make_mask([0, 1, 170, 32, 0, 140, 50], KERNEL_DEVICE, **MASKS[name])
    rows = make_rows(mask.lengths, [0, 2, 70, 0, 0, 1, 16])
    assert_matches_definition(TritonAttention().of_rows, mask, rows, 2, 12, torch.float32)


@pytest.mark.skipif(KERNEL_DEVICE == "cuda", reason="each example would be compiled anew")
@settings(max_examples=15)
@given(
    sequences=st.lists(st.tuples(st.integers(1, 300), st.integers(0, 20)), min_size=1, max_size=2),
    context=st.integers(0, 70),
    targets=st.integers(0, 100),
    window=st.none() | st.integers(0, 150),
    target_group=st.integers(1, 40),
)
def test_only_keys_that_are_masked_out_are_skipped(sequences, **rules):
    lengths, counts = map(list, zip(*sequences, strict=True))
    mask, rows = make_mask(lengths, **rules), make_rows(lengths, counts)
    for attention in (TritonAttention(), BucketedAttention()):
        assert_matches_definition(attention.of_rows, mask, rows, 1, 16, torch.float32)


@pytest.mark.parametrize("name", ["bucketed", "chunked", "triton"])
@pytest.mark.usefixtures("short_spans")
def test_padding_gets_zeros(name):
    mask = make_mask([0, 70, 33, 0], KERNEL_DEVICE, **MASKS["everything"])
    rows = make_rows([*mask.lengths, 150], [0, 20, 1, 0, 20])
    assert_matches_definition(ALL[name].of_rows, mask, rows, 2, 12, torch.float32, padding=150)


@pytest.mark.parametrize("lengths", [[0, 0], [5, 3]])
@pytest.mark.parametrize("attention", ALL.values(), ids=ALL)
def test_no_rows(attention, lengths):
    mask = make_mask(lengths, KERNEL_DEVICE)
    assert_matches_definition(attention.of_rows, mask, make_rows(lengths, [0, 0]), 2, 12, torch.float32)


@pytest.mark.parametrize("attention", PLAIN.values(), ids=PLAIN)
def test_plain_does_only_the_rows_work(attention):
    mask = make_mask([500, 400, 450], KERNEL_DEVICE)
    rows = make_rows(mask.lengths, [1, 1, 1])
    q, vk, _ = make_inputs(sum(mask.lengths), rows, 1, 4, torch.float32)
    with FlopCounterMode(display=False) as counter:
        attention.of_rows(q, *vk.unbind(1), rows, mask, 1.0)
    assert 1 <= counter.get_total_flops() / (2 * vk.numel()) <= 8


def test_bucketed_is_traced_once_for_all_sizes():
    graphs = []
    traced = torch.compile(
        BucketedAttention().of_rows,
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
        dynamic=True,
    )
    for lengths, counts in [([70, 33, 9], [20, 1, 5]), ([5, 200, 90, 31], [1, 2, 0, 2])]:
        mask = make_mask(lengths, KERNEL_DEVICE, **MASKS["everything"])
        assert_matches_definition(traced, mask, make_rows(lengths, counts), 2, 12, torch.float32, padding=9)
    assert len(graphs) == 1


def test_kernel_gives_dv_and_dk_in_one_tensor():
    rows = make_rows([9], [1])
    inputs = make_inputs(9, rows, 2, 12, torch.float32)
    *_, dk, dv = results(TritonAttention().of_rows, *inputs, rows, make_mask([9], KERNEL_DEVICE))
    assert dv.stride() == dk.stride() == (48, 12, 1)
    assert dk.data_ptr() == dv.data_ptr() + dv[0].nbytes


def test_kernel_counts_its_work():
    rows, counts = make_rows([9, 5], [1, 1]), []
    q, vk, d_out = make_inputs(14, rows, 2, 12, torch.float32)
    with counting(lambda kind, count, *_: nullcontext(counts.append((kind, *count()[:2])))):
        results(TritonAttention().of_rows, q, vk, d_out, rows, make_mask([9, 5], KERNEL_DEVICE))
    assert counts == [
        ("attention", vk.nbytes + 2 * q.nbytes, 2 * vk.numel()),
        ("attention", 2 * vk.nbytes + 3 * q.nbytes, 5 * vk.numel()),
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "head_dim", "dtype"),
    [("causal", 128, torch.bfloat16), ("long-context", 64, torch.float16), ("everything", 256, torch.float32)]
    + [("everything", head_dim, torch.bfloat16) for head_dim in (50, 256)],
)
def test_kernel_matches_definition_at_full_size(name, head_dim, dtype):
    rows = make_rows([*RAGGED, 300], [0, 1, 300, 16, 0, 17, 0, 5, 1, 64, 65, 33, 3, 4])
    mask = make_mask(RAGGED, "cuda", **MASKS[name])
    assert_matches_definition(TritonAttention().of_rows, mask, rows, 4, head_dim, dtype, padding=300)


@pytest.mark.gpu
def test_kernel_is_compiled_once_and_replays_exactly_for_other_lengths():
    def batch(lengths, counts):
        mask, rows = pad_mask(make_mask(lengths, "cuda"), 3000, 2000), make_rows(lengths, counts)
        return *make_inputs(3000, rows, 4, 128, torch.bfloat16), rows, mask

    def run(*inputs):
        return results(TritonAttention().of_rows, *inputs)

    captured, other = batch([2000, 1, 700], [40, 1, 7]), batch([300, 1500, 16], [1, 17, 30])
    expected = run(*other)
    with no_compiling(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = run(*captured)
    for old, new in zip([*captured[:4], captured[4].offsets], [*other[:4], other[4].offsets], strict=True):
        old.copy_(new)
    graph.replay()
    assert all(map(torch.equal, found, expected))
    with no_compiling():
        rows = make_rows([77], [1])
        run(*make_inputs(77, rows, 4, 128, torch.bfloat16), rows, make_mask([77], "cuda"))


@pytest.mark.gpu(alone=True)
def test_kernel_reaches_beyond_32_bits():
    lengths = [2**21 + 5, 300, 200]
    rows = make_rows(lengths, [0, 40, 2])
    q, vk, d_out = make_inputs(500, rows, 4, 128, torch.bfloat16)
    expected = results(
        by_definition, *(x.double() for x in (q, vk, d_out)), rows - lengths[0], make_mask([300, 200], "cuda")
    )
    vk = torch.nn.functional.pad(vk, (0, 0, 0, 0, 0, 0, lengths[0], 0))
    found = results(TritonAttention().of_rows, q, vk, d_out, rows, make_mask(lengths, "cuda"))
    for got, want in zip(found, expected, strict=True):
        assert (got[-500:] - want).norm() <= TOLERANCES[torch.bfloat16] * want.norm()
        assert not got[:-500].sum(dim=(1, 2)).any()
