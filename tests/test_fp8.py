"""FP8 in the fused layer. Without a GPU, the kernels run in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F
from layers import errors, make_inputs, make_layer, one_pass
from test_attention import make_mask
from triton_tools import KERNEL_DEVICE, interpreted_fp8, poisoned_memory, quick_interpreter  # noqa: F401

from recbench.errors import UsageError
from recbench.kernels import FusedOps, PlainOps, ReferenceAttention, TritonAttention
from recbench.kernels.devices import has_fp8
from recbench.kernels.layer.fp8 import Role, Scales
from recbench.kernels.layer.products import Fp8Products, Operand

DEVICE = torch.device(KERNEL_DEVICE)
pytestmark = [
    pytest.mark.usefixtures("poisoned_memory", "quick_interpreter", "interpreted_fp8"),
    pytest.mark.skipif(DEVICE.type == "cuda" and not has_fp8(DEVICE), reason="needs a GPU with FP8"),
]
both_variants = pytest.mark.parametrize("variant", ["nvidia", "meta"])
HALF = torch.float16  # The interpreter truncates to bfloat16.


def fp8_layer(width=32, heads=2, head_dim=16, **settings):
    return make_layer(FusedOps(), width, heads, head_dim, fp8=True, **settings)


def whole_errors(found, expected):
    return errors(*({name + " ": values for name, values in each.items()} for each in (found, expected)))


class RoundedLinear(torch.autograd.Function):
    """A product in float64 of operands that were rounded to FP8, each scaled by its own peak."""

    @staticmethod
    def rounded(x, role):
        factor = (role.target / x.abs().max()).log2().floor().exp2()
        return (x * factor).to(role.dtype).double() / factor

    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = RoundedLinear.rounded(x, Role.NORMED), RoundedLinear.rounded(weight, Role.W1)
        return ctx.x @ ctx.weight.T

    @staticmethod
    def backward(ctx, d_out):
        d_out = RoundedLinear.rounded(d_out, Role.D_OUT)
        return d_out @ ctx.weight, d_out.T @ ctx.x


def assert_matches_float64(tokens, width, heads, head_dim, dtype, attentions=(None, None), mask=None, **settings):
    """Both in the first step, which measures each operand before it casts it, and in the next, which casts at once."""
    x, d_out = make_inputs(tokens, width, dtype)
    rows = settings.pop("rows", None)
    reference = make_layer(PlainOps(), width, heads, head_dim, attention=attentions[1], **settings).double()
    exact = one_pass(reference, x.double(), d_out.double(), mask, rows=rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(F, "linear", lambda x, w, bias=0: RoundedLinear.apply(x, w) + bias)
        allowed = whole_errors(one_pass(reference, x.double(), d_out.double(), mask, rows=rows), exact)
    layer = fp8_layer(width, heads, head_dim, attention=attentions[0], **settings)
    for _ in range(2):
        found = one_pass(layer, x, d_out, mask, rows=rows)
        worst = whole_errors(found, exact)
        assert all(worst[name] < min(1.3 * allowed[name] + 0.01, 0.15) for name in worst), (worst, allowed)
        assert worst["uvqk.weight "] > 0.02  # It really is FP8.
        assert max(errors(found, exact).values()) < 0.5


@both_variants
def test_its_error_is_that_of_rounding_the_operands(variant):
    assert_matches_float64(150, 48, 2, 16, HALF, variant=variant)


@both_variants
def test_so_is_that_of_a_layer_for_scored_rows(variant):
    mask, rows = make_mask([30, 0, 19, 21], DEVICE, targets=2), torch.arange(1, 70, 3, device=DEVICE)
    attentions = TritonAttention(), ReferenceAttention()
    assert_matches_float64(70, 48, 2, 16, HALF, attentions, mask, variant=variant, rows=rows)


@pytest.mark.gpu
@pytest.mark.parametrize(("variant", "head_dim"), [("nvidia", 256), ("meta", 128)])
def test_so_is_that_of_a_wide_layer_around_the_triton_attention(variant, head_dim):
    mask = make_mask([1, 0, 1500, 2, 777], "cuda", targets=2, context=1)
    attentions = TritonAttention(), ReferenceAttention()
    assert_matches_float64(2280, 4 * head_dim, 4, head_dim, torch.bfloat16, attentions, mask, variant=variant)
    assert_matches_float64(40011, 4 * head_dim, 4, head_dim, torch.bfloat16, variant=variant)


@pytest.mark.parametrize(("role", "dtype"), [(Role.GATED, HALF), (Role.W1, torch.float32), (Role.D_OUT, HALF)])
def test_a_cast_rounds_as_torch_does_saturates_and_notes_its_peak(role, dtype):
    scales = Scales(True).to(DEVICE)
    products = Fp8Products(FusedOps.launch, HALF, DEVICE, scales)
    x = make_inputs(131, 144, HALF)[1].to(dtype)
    products.operand(role, Operand(x / 64))
    scales.end_step()
    scales.prepare()
    rows, transposed, scale = products.operand(role, Operand(x))

    most = torch.finfo(role.dtype).max
    assert role.target / 2 < scale.factor * x.abs().max() / 64 <= role.target
    assert scale.factor * scale.inverse == 1
    assert torch.equal(rows.float(), (x.float() * scale.factor).clamp(-most, most).to(role.dtype).float())
    assert rows.float().max() == most
    assert torch.equal(transposed.float(), F.pad(rows.float().T, (0, 125)))
    assert scales.peaks[role, :2].tolist() == [x.abs().max(), x.abs().max() / 64]


def test_the_scales_follow_the_gradients_down_and_up():
    layer, (x, d_out) = fp8_layer(), make_inputs(5, 32, torch.bfloat16)
    first = one_pass(layer, x, d_out)["x"].float()

    def error(size):
        return ((one_pass(layer, x, d_out * size)["x"].float() / size - first).norm() / first.norm()).item()

    small = [error(2.0**-40) for _ in range(18)]
    assert min(small[:16]) > 0.3  # They underflow until the large peak is forgotten.
    assert small[17] < 0.1  # The second gradient needs a step more, as it comes from the first.
    assert error(1.0) > 0.3
    assert min(error(1.0) for _ in range(2)) < 0.1


@both_variants
def test_recompute_changes_no_bit(variant):
    def second_step(recompute):
        layer, (x, d_out) = fp8_layer(dropout=0.3, recompute=recompute, variant=variant), make_inputs(11, 32, HALF)
        return one_pass(layer, x, d_out / 8), one_pass(layer, x, d_out), layer.fp8.peaks

    none, *others = map(second_step, ("none", "selective", "layer"))
    for other in others:
        torch.testing.assert_close(other, none, rtol=0, atol=0)


@pytest.mark.parametrize(("recompute", "operands"), [("none", 2), ("selective", 0)])
def test_only_transposed_operands_are_kept_and_selective_recompute_keeps_none(recompute, operands):
    layer, saved = fp8_layer(recompute=recompute, variant="meta"), []
    x = make_inputs(130, 32, HALF)[0].requires_grad_()
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each), id),
        torch.autocast(DEVICE.type, HALF),
    ):
        layer(x, None)
    lengths = [each.shape[1] for each in saved if each.itemsize == 1]
    assert sorted(lengths) == [128] * 2 + [256] * operands  # The two weights, and the tokens with their padding.


def test_a_resumed_layer_goes_on_with_the_same_scales_and_evaluation_leaves_them():
    layer, resumed, (x, d_out) = fp8_layer(), fp8_layer(), make_inputs(11, 32, HALF)
    one_pass(layer, x, d_out / 256)
    resumed.load_state_dict(layer.state_dict())
    with torch.no_grad(), torch.autocast(DEVICE.type, HALF):
        assert torch.equal(layer.eval()(x, None), resumed.eval()(x, None))
        resumed(x.flip(1), None)
    assert torch.equal(layer.fp8.peaks, resumed.fp8.peaks)

    expected = one_pass(layer.train(), x, d_out)
    torch.testing.assert_close(one_pass(resumed.train(), x, d_out), expected, rtol=0, atol=0)
    assert not torch.equal(one_pass(fp8_layer(), x, d_out)["x"], expected["x"])


def test_a_checkpoint_loads_with_or_without_fp8():
    layer, plain, inputs = fp8_layer(), make_layer(PlainOps(), 32, 2, 16), make_inputs(11, 32, HALF)
    first = one_pass(layer, *inputs)
    assert layer.state_dict().keys() - plain.state_dict().keys() == {"fp8.peaks"}
    plain.load_state_dict(layer.state_dict())
    layer.load_state_dict(plain.state_dict())
    torch.testing.assert_close(one_pass(layer, *inputs), first, rtol=0, atol=0)


def test_no_tokens_give_zero_gradients_and_leave_the_scales():
    layer = fp8_layer()
    assert not any(each.any() for each in one_pass(layer, *make_inputs(0, 32, HALF)).values())
    assert not any(map(layer.fp8.knows, Role))


def test_what_cannot_run_is_refused():
    with pytest.raises(UsageError, match=r"since Ada or Hopper, and this run is on cpu\. Remove model\.fp8"):
        FusedOps().check_fp8(torch.device("cpu"), 64, 64, torch.bfloat16)
    with pytest.raises(UsageError, match="PlainOps has no FP8"):
        PlainOps().check_fp8(DEVICE, 64, 64, torch.bfloat16)
    with pytest.raises(UsageError, match="multiple of 16, not 50"):
        FusedOps().check_fp8_model(50, 64, torch.bfloat16)
    with pytest.raises(UsageError, match="bf16-mixed"):
        FusedOps().check_fp8_model(64, 64, torch.float32)


@pytest.mark.gpu
def test_a_new_token_count_neither_compiles_nor_syncs(monkeypatch):
    import triton

    layer, compiled = fp8_layer(1024, 4, 256, dropout=0.2), []
    first, *others = (make_inputs(tokens, 1024, torch.bfloat16) for tokens in (100, 1, 16, 4097))
    for _ in range(2):
        one_pass(layer, *first)
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **about: compiled.append(about["repr"]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for inputs in others:
            one_pass(layer, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not compiled
