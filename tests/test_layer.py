"""The layer's ops and recompute. Without a GPU, the kernels run in Triton's interpreter."""

import gc
import weakref
from itertools import combinations

import pytest
import tiny
import torch
from helpers import fit
from layers import errors, make_inputs, make_layer, one_pass
from test_attention import make_mask
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton_tools import KERNEL_DEVICE, poisoned_memory, quick_interpreter  # noqa: F401

from recbench.errors import UsageError
from recbench.kernels import Attention, BucketedAttention, FusedOps, PlainOps, ReferenceAttention, TritonAttention
from recbench.planning.fake_ops import UnlaunchedOps

pytestmark = pytest.mark.usefixtures("poisoned_memory", "quick_interpreter")

# The interpreter truncates to bfloat16, where a GPU rounds.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2 if KERNEL_DEVICE == "cuda" else 6e-2}
both_ops = pytest.mark.parametrize("ops", [PlainOps, FusedOps])
both_variants = pytest.mark.parametrize("variant", ["nvidia", "meta"])


def assert_matches_float64(tokens, width, heads, head_dim, dtype, attentions=(None, None), mask=None, **settings):
    autocast, rows, ops = settings.pop("autocast", None), settings.pop("rows", None), settings.pop("ops", FusedOps)
    rows = None if rows is None else torch.tensor(rows, device=KERNEL_DEVICE, dtype=torch.int64)
    x, d_out = make_inputs(tokens, width, dtype)
    reference = make_layer(PlainOps(), width, heads, head_dim, attention=attentions[1], **settings).double()
    layer = make_layer(ops(), width, heads, head_dim, attention=attentions[0], **settings)
    found = one_pass(layer, x, d_out, mask, autocast, rows=rows)
    assert found["out"].dtype == found["x"].dtype == dtype
    exact = one_pass(reference, x.double(), d_out.double(), mask, rows=rows, alone=False)
    worst, allowed = errors(found, exact), dict.fromkeys(exact, TOLERANCES[autocast or dtype])
    if worst["out"] > allowed["out"]:  # Where the attention's terms nearly cancel, the plain layer is no closer.
        plain = one_pass(reference.float(), x, d_out, mask, autocast, rows=rows, alone=False)
        allowed["out"] = 1.1 * errors(plain, {"out": exact["out"]})["out"]
    assert all(worst[name] < allowed[name] for name in worst), worst


@pytest.mark.parametrize(
    ("tokens", "width", "heads", "head_dim", "dtype"),
    [
        (1, 24, 2, 8, torch.float32),
        (300, 13, 3, 5, torch.float32),
        (5, 1100, 1, 40, torch.float32),
        (6, 40, 4, 256, torch.float16),
        (37, 128, 2, 48, torch.bfloat16),
    ],
    ids=str,
)
@both_variants
def test_the_fused_layer_matches_float64(tokens, width, heads, head_dim, dtype, variant):
    assert_matches_float64(tokens, width, heads, head_dim, dtype, variant=variant)


@both_ops
@both_variants
@pytest.mark.parametrize("recompute", ["none", "selective", "layer"])
def test_scored_rows_alone_are_those_of_the_whole_layer(ops, variant, recompute):
    mask = make_mask([1, 0, 19, 2, 7], KERNEL_DEVICE, targets=2, context=1)
    attentions = TritonAttention() if ops is FusedOps else BucketedAttention(), ReferenceAttention()
    settings = {"rows": [28, 18, 19, 0, 18], "ops": ops, "variant": variant, "recompute": recompute}
    assert_matches_float64(29, 24, 2, 16, torch.float32, attentions, mask, **settings)


def test_a_subclass_that_projects_in_its_own_way_does_so_for_the_keys_too():
    class Flipped(FusedOps):
        def project(self, x, weights, settings):
            return super().project(x, weights._replace(uvqk_weight=weights.uvqk_weight.flip(0)), settings)

    layer, inputs, rows = make_layer(Flipped()), make_inputs(9, 24), torch.tensor([2, 8], device=KERNEL_DEVICE)
    worst = errors(one_pass(layer, *inputs, rows=rows), one_pass(layer, *inputs, rows=rows, alone=False))
    assert max(worst.values()) < TOLERANCES[torch.float32], worst


def test_a_float32_stream_stays_so_under_autocast():
    assert_matches_float64(9, 24, 2, 8, torch.float32, autocast=torch.float16, recompute="selective")


def test_it_matches_with_real_attention_on_a_ragged_batch():
    mask = make_mask([1, 0, 19, 2, 7], KERNEL_DEVICE, targets=2, context=1)
    assert_matches_float64(29, 24, 2, 8, torch.float32, (BucketedAttention(), ReferenceAttention()), mask)


class Scattered(Attention):
    """K gets no gradient. Q's has gaps between its rows, and V's is by columns."""

    def __call__(self, q, k, v, mask, scale):
        q, v = q.view_as(q), v.view_as(v)
        q.register_hook(lambda gradient: torch.stack([gradient + 1, gradient], dim=1)[:, 1])
        v.register_hook(lambda gradient: gradient.permute(1, 2, 0).contiguous().permute(2, 0, 1))
        return (q + v * v).transpose(0, 2).contiguous().transpose(0, 2)


def test_an_attention_may_return_any_layout():
    assert_matches_float64(9, 24, 2, 8, torch.float32, (Scattered(), Scattered()))


@both_ops
@pytest.mark.parametrize("recompute", ["none", "selective", "layer"])
def test_no_tokens_give_zero_gradients(ops, recompute):
    found = one_pass(make_layer(ops(), dropout=0.2, recompute=recompute), *make_inputs(0, 24))
    assert found["out"].shape == found["x"].shape == (0, 24)
    assert not any(each.any() for each in found.values())


def dropout_factors(tokens, width, dropout, seed=2):
    """What a fused layer multiplies each gated value by. W2 is the identity, so the result shows them."""
    layer = make_layer(FusedOps(), width, 2, width // 2, dropout)
    with torch.no_grad():
        layer.output.weight.copy_(torch.eye(width))
        layer.uvqk.bias.add_(5)  # With the next, it keeps the gated values away from 0.
        layer.attention_norm.bias.add_(20)
        x = make_inputs(tokens, width)[0]
        torch.manual_seed(seed)
        return (layer.train()(x, None) - x) / (layer.eval()(x, None) - x)


def test_dropout_has_its_rate_and_scale_and_follows_the_seed():
    factors = dropout_factors(96, 128, 0.2)
    kept = (factors != 0).float()
    torch.testing.assert_close(factors, kept * 65536 / (65536 - 13107), rtol=2e-6, atol=0)
    for lane in range(8):  # Each takes its own 16 bits of a draw.
        assert kept[:, lane::8].mean().item() == pytest.approx(0.8, abs=0.04)
    others = [kept.roll(shift, 1) for shift in (1, 2, 4, 8, 64)] + [kept.roll(shift, 0) for shift in (1, 8, 32)]
    for other in [*others, dropout_factors(96, 128, 0.2, seed=3) != 0]:
        assert (kept * other).mean().item() == pytest.approx(0.64, abs=0.025)


def test_metas_three_parts_are_dropped_independently_and_alike_in_both_passes():
    layer, (x, d_out) = make_layer(FusedOps(), 96, 2, 16, 0.5, variant="meta"), make_inputs(64, 96)
    with torch.no_grad():
        layer.output.weight.copy_(torch.eye(96))
    found = one_pass(layer, x, d_out)
    factors = (found["out"] != x) * 2.0
    for part, other in combinations(factors.chunk(3, dim=1), 2):
        assert (part * other).mean().item() == pytest.approx(1, abs=0.15)

    reference = make_layer(PlainOps(), 96, 2, 16, 0.5, variant="meta").double()
    reference.load_state_dict(layer.state_dict())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "native_dropout", lambda gated, *_: (gated * factors,))
        worst = errors(found, one_pass(reference, x.double(), d_out.double()))
    assert max(worst.values()) < TOLERANCES[torch.float32], worst


def test_the_backward_pass_drops_what_the_forward_pass_did():
    factors = (dropout_factors(20, 24, 0.5) != 0) * 2.0

    class KnownDropout(PlainOps):
        def output(self, attended, projection, weights, settings):
            projection.u = projection.u * factors
            return super().output(attended, projection, weights, settings)

    x, d_out = make_inputs(20, 24)
    expected = one_pass(make_layer(KnownDropout(), 24, 2, 12).double(), x.double(), d_out.double())
    worst = errors(one_pass(make_layer(FusedOps(), 24, 2, 12, 0.5), x, d_out), expected)
    assert max(worst.values()) < TOLERANCES[torch.float32], worst


@both_ops
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@both_variants
def test_recompute_changes_no_bit_with_dropout(ops, dtype, variant):
    inputs = make_inputs(11, 24, dtype)
    none, *others = (
        one_pass(make_layer(ops(), 24, 3, 5, 0.3, recompute, variant=variant), *inputs)
        for recompute in ("none", "selective", "layer")
    )
    for other in others:
        torch.testing.assert_close(other, none, rtol=0, atol=0)


class Watch(TorchDispatchMode):
    """Counts matrix products, and follows the memory of every tensor that is made."""

    def __init__(self):
        super().__init__()
        self.products, self.peak, self.storages = 0, 0, weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.products += func.overloadpacket.__name__ in ("mm", "addmm", "addmm_")
        self.storages.update(each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result

    def units(self, like):
        """How many tensors such as `like` the live ones come to. Weights and statistics are too small to count."""
        return sum(storage.nbytes() // like.nbytes for storage in self.storages)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    ("ops", "variant", "recompute", "units", "products"),
    [
        (PlainOps, "nvidia", "none", 13, 6),
        (PlainOps, "nvidia", "selective", 6, 6),
        (PlainOps, "nvidia", "layer", 1, 7),
        (PlainOps, "meta", "none", 12, 6),
        (PlainOps, "meta", "selective", 6, 6),
        (UnlaunchedOps, "nvidia", "none", 11, 6),
        (UnlaunchedOps, "nvidia", "selective", 6, 6),
        (UnlaunchedOps, "nvidia", "layer", 1, 8),
        (UnlaunchedOps, "meta", "none", 10, 6),
        (UnlaunchedOps, "meta", "selective", 6, 6),
    ],
)
@pytest.mark.usefixtures("no_collector")
def test_what_is_kept_and_what_is_repeated(ops, variant, recompute, units, products):
    """Without the kernels, since the interpreter's own garbage would hold on to tensors."""
    layer = make_layer(ops(), 16, 2, 8, 0.2, recompute, device="cpu", variant=variant)
    x, d_out = make_inputs(500, 16, device="cpu")
    with Watch() as watch:
        out = layer(x.requires_grad_(), None)
        watch.storages.discard(x.untyped_storage())
        assert watch.units(x) == units  # The result stands in for x, which the layer before made.
        out.backward(d_out)
        for outside in x, d_out:
            watch.storages.discard(outside.untyped_storage())
        assert watch.units(x) == 2  # The result, and x's gradient.
        assert watch.products == products
        del out
        layer(x, None)  # With no backward pass.
        watch.storages.discard(x.untyped_storage())
        assert watch.units(x) == 1


@both_variants
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.usefixtures("no_collector")
def test_selective_recompute_lowers_the_peak_of_two_layers(variant, fp8):
    def peak(recompute):
        options = {"device": "cpu", "variant": variant, "fp8": fp8}
        layers = [make_layer(UnlaunchedOps(), 32, 2, 16, 0.2, recompute, **options) for _ in range(2)]
        x, d_out = make_inputs(1024, 32, torch.bfloat16, "cpu")
        for _ in range(2):  # FP8's first step measures its scales.
            with Watch() as watch, torch.autocast("cpu"):
                layers[1](layers[0](x.requires_grad_(), None), None).backward(d_out)
        return watch.peak

    assert peak("selective") < peak("none")


def test_a_run_uses_and_records_its_ops_and_recompute(device):
    module = tiny.module("ranking", recompute="selective")
    fit(module, tiny.data("ranking", batches=2, eval_batches=1), device)
    ops = "FusedOps" if device == "cuda" else "PlainOps"
    assert {"ops": ops, "recompute": "selective"}.items() <= module.kernels().items()
    layers = module.recommender.model.encoder.layers
    assert {(type(layer.ops).__name__, layer.recompute) for layer in layers} == {(ops, "selective")}


def test_what_cannot_run_is_refused():
    with pytest.raises(UsageError, match=r"needs a CUDA device.*PlainOps"):
        FusedOps().check(torch.device("cpu"), 64, 64, torch.bfloat16)
    with pytest.raises(UsageError, match="head_dim of up to 8192, not 8200"):
        FusedOps().check_widths(8192, 8200)
    with pytest.raises(UsageError, match=r"not torch\.float64"):
        one_pass(make_layer(FusedOps()).double(), *make_inputs(3, 24, torch.float64))
    with pytest.raises(UsageError, match="none, selective, layer, not 'all'"):
        make_layer(PlainOps(), recompute="all")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "width", "heads", "head_dim", "dtype"),
    [
        (20011, 1024, 4, 256, torch.bfloat16),
        (20011, 200, 3, 40, torch.float16),
        (20011, 272, 2, 128, torch.float16),
        (1201, 8192, 8, 256, torch.bfloat16),
    ],
    ids=str,
)
@both_variants
def test_it_matches_where_each_program_takes_many_tiles(tokens, width, heads, head_dim, dtype, variant):
    assert_matches_float64(tokens, width, heads, head_dim, dtype, variant=variant)


@pytest.mark.gpu
def test_recompute_changes_no_bit_at_full_width():
    inputs = make_inputs(20011, 1024, torch.bfloat16)
    none, *others = (
        one_pass(make_layer(FusedOps(), 1024, 4, 256, 0.2, recompute), *inputs)
        for recompute in ("none", "selective", "layer")
    )
    for other in others:
        torch.testing.assert_close(other, none, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("variant", "head_dim"), [("nvidia", 256), ("meta", 128)])
@pytest.mark.parametrize("rows", [None, [0, 1500, 1502, 2279]], ids=["all", "scored"])
@pytest.mark.parametrize("recompute", ["selective", "layer"])
def test_it_matches_around_the_triton_attention(variant, head_dim, rows, recompute):
    mask = make_mask([1, 0, 1500, 2, 777], "cuda", targets=2, context=1)
    attentions = TritonAttention(), ReferenceAttention()
    settings = {"variant": variant, "rows": rows, "recompute": recompute}
    assert_matches_float64(2280, 4 * head_dim, 4, head_dim, torch.bfloat16, attentions, mask, **settings)


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", ["none", "selective", "layer"])
def test_a_new_token_count_neither_compiles_nor_syncs(recompute, monkeypatch):
    import triton

    layer, compiled = make_layer(FusedOps(), 1024, 4, 256, 0.2, recompute), []
    first, *others = (make_inputs(tokens, 1024, torch.bfloat16) for tokens in (100, 1, 16, 4097))
    one_pass(layer, *first)
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **about: compiled.append(about["repr"]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for inputs in others:
            one_pass(layer, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not compiled


@pytest.mark.gpu
def test_rows_past_two_to_the_31_elements_are_right():
    """UVQK is the tensor that gets there. Only the last rows have a gradient, so a small layer can follow them."""
    if torch.cuda.get_device_properties(0).total_memory < 30 * 2**30:
        pytest.skip("needs a GPU of 32 GB")
    x, d_out = make_inputs(300, 1024, torch.bfloat16)
    expected = one_pass(make_layer(PlainOps(), 1024, 4, 256).double(), x.double(), d_out.double())
    long_x, long_d_out = (torch.nn.functional.pad(each, (0, 0, 2**19, 0)) for each in (x, d_out))
    found = one_pass(make_layer(FusedOps(), 1024, 4, 256, recompute="selective"), long_x, long_d_out)
    worst = errors(found | {name: found[name][2**19 :] for name in ("out", "x")}, expected)
    assert max(worst.values()) < TOLERANCES[torch.bfloat16], worst
