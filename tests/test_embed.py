"""The fused first input of the layers, against the plain one in float64."""

from unittest import mock

import pytest
import torch
from triton_tools import KERNEL_DEVICE, poisoned_memory, quick_interpreter  # noqa: F401

from recbench.errors import UsageError
from recbench.kernels.layer import PlainOps, Term
from recbench.kernels.layer.embed import _segments, embed

pytestmark = pytest.mark.usefixtures("quick_interpreter", "poisoned_memory")

TOLERANCES = {torch.bfloat16: 6e-3, torch.float16: 6e-4, torch.float32: 1e-5}


def no_compiling():
    return mock.patch("triton.knobs.runtime.jit_cache_hook", lambda **hook: pytest.fail(f"compiled {hook['repr']}"))


def make_terms(tokens, width, dtype, rows=20):
    """A table with a hot row and unused ones, a frozen one, a tiny one, and one that few tokens use, once each."""
    torch.manual_seed(0)
    skewed = torch.randint(-2, rows - 3, (tokens,)).masked_fill(torch.rand(tokens) < 0.5, 4)
    once = torch.randperm(tokens) - max(tokens - 7, 0)
    tables = [
        (rows, dtype, skewed, 2.5),
        (5, dtype, torch.randint(5, (tokens,)), 1),
        (2, torch.float32, torch.randint(2, (tokens,), dtype=torch.int32), 1.0),
        (7, dtype, once, -0.5),
    ]
    return [
        Term(torch.randn(size, width).to(KERNEL_DEVICE, kind).requires_grad_(size != 5), at.to(KERNEL_DEVICE), scale)
        for size, kind, at, scale in tables
    ]


def gradients(out, d_out, terms):
    return torch.autograd.grad(out, [term.rows for term in terms if term.rows.requires_grad], d_out)


def assert_matches_plain(terms, dropout, dtype):
    exact = [term._replace(rows=term.rows.detach().double().requires_grad_(term.rows.requires_grad)) for term in terms]
    out, expected = embed(terms, dropout, dtype), PlainOps().embed(exact, 0, torch.float64)
    if dropout:
        expected = expected * ((out != 0) | (expected.abs() < 1e-7)) / (1 - dropout)
    d_out = torch.randn_like(out)
    found, wanted = [out, *gradients(out, d_out, terms)], [expected, *gradients(expected, d_out.double(), exact)]
    assert out.dtype == dtype
    for got, want in zip(found, wanted, strict=True):
        assert got.shape == want.shape
        assert ((got - want).norm(dim=1) <= TOLERANCES[got.dtype] * want.norm(dim=1)).all()


@pytest.mark.parametrize(
    ("tokens", "width", "dtype", "dropout"),
    [(700, 24, torch.float32, 0.25), (150, 50, torch.float16, 0), (20, 1100, torch.float32, 0.5)],
)
def test_matches_plain(tokens, width, dtype, dropout):
    assert_matches_plain(make_terms(tokens, width, dtype), dropout, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "width", "rows"), [(50_000, 512, 70_000), (3000, 8192, 300)])
def test_matches_plain_at_full_size(tokens, width, rows):
    assert_matches_plain(make_terms(tokens, width, torch.bfloat16, rows), 0.25, torch.bfloat16)


def test_no_tokens_give_gradients_of_zero():
    terms = make_terms(0, 24, torch.float32)
    assert_matches_plain(terms, 0.25, torch.float32)


def test_takes_views_and_a_table_without_rows():
    wide = torch.randn(6, 40, device=KERNEL_DEVICE, requires_grad=True)
    indices = torch.randint(6, (61,), device=KERNEL_DEVICE)
    terms = [Term(wide[:, 3:27], indices[1::2]), Term(wide[:0, :24], torch.full_like(indices, -1)[31:])]
    assert_matches_plain(terms, 0, torch.float32)


def test_dropout_has_its_rate_and_follows_the_seed():
    terms = [Term(torch.ones(1, 2048, device=KERNEL_DEVICE), torch.zeros(32, dtype=torch.long, device=KERNEL_DEVICE))]

    def kept(seed):
        torch.manual_seed(seed)
        return embed(terms, 0.25, torch.float32) != 0

    first = kept(0)
    assert first.float().mean().item() == pytest.approx(0.75, abs=0.01)
    assert first.equal(kept(0))
    for one, other in [(first, kept(1)), first.chunk(2, dim=0), first.chunk(2, dim=1)]:
        assert (one & other).float().mean().item() == pytest.approx(0.75**2, abs=0.015)


@pytest.mark.parametrize("rows", [2**16 - 16, 2**16])
def test_keys_are_narrowed_only_where_they_fit(rows, device):
    order, starts = _segments(torch.tensor([rows - 1, 0, -1, 2**15, 0], dtype=torch.int32, device=device), rows)
    assert order.tolist() == [2, 1, 4, 3, 0]
    assert starts[[0, 1, 2**15, 2**15 + 1, rows - 1, rows]].tolist() == [1, 3, 3, 4, 4, 5]


def test_refuses_float64():
    with pytest.raises(UsageError, match=r"not torch.float64.*PlainOps"):
        embed(make_terms(3, 8, torch.float64), 0, torch.float32)


@pytest.mark.gpu
def test_is_compiled_once_and_replays_exactly_with_new_masks():
    def run(terms):
        out = embed(terms, 0.25, torch.bfloat16)
        return out.detach(), *gradients(out, out.detach(), terms)

    run(make_terms(1, 512, torch.bfloat16, rows=32))
    terms = make_terms(5001, 512, torch.bfloat16, rows=37)
    with no_compiling(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = run(terms)
    for seed in (1, 2):
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        assert all(map(torch.equal, found, run(terms)))


@pytest.mark.gpu(alone=True)
def test_reaches_beyond_32_bits():
    """In the tokens and in a table."""
    size = 2**21 + 8
    for tokens, rows in [(size, 8), (8, size)]:
        table, indices = torch.ones(rows, 1024, device="cuda", dtype=torch.bfloat16), torch.full((tokens,), -1).cuda()
        table[-8:].normal_()
        indices[-8:] = torch.arange(rows - 8, rows)
        out = embed([Term(table.requires_grad_(), indices)], 0, torch.bfloat16)
        (gradient,) = torch.autograd.grad(out, table, out)
        assert out[-8:].equal(table[-8:])
        assert gradient[-8:].equal(table[-8:])
        del table, out, gradient
