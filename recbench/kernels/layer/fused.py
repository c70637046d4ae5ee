"""The layer's ops as autograd functions, each a matrix product with Triton kernels around it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from recbench.errors import UsageError
from recbench.kernels.attention import Attention, TritonAttention
from recbench.kernels.devices import has_fp8, require_triton, require_triton_dtype
from recbench.kernels.jagged import JaggedMask, aligned, counted_attention
from recbench.kernels.layer.embed import embed
from recbench.kernels.layer.fp8 import Role
from recbench.kernels.layer.launch import Launcher, dropped_draws
from recbench.kernels.layer.ops import LayerOps, LayerSettings, LayerWeights, Projection, Term, rebuilding
from recbench.kernels.layer.products import Fp8Products, Operand, Products

MAX_WIDTH = 8192
_FP8_MULTIPLE = 16
_FIX = "Set model.ops to PlainOps"


class FusedOps(LayerOps):
    """Its `output` takes only what its own `project` made."""

    compilable, has_meta_variant = False, True
    launch = Launcher()

    def project(self, x: Tensor, weights: LayerWeights, settings: LayerSettings) -> Projection:
        call = self._call(x, weights, settings)
        # W2's product can add to a copy of x, which the norm makes on its way.
        call.in_place = settings.exchange.ranks == 1 and call.products.adds_in_place(x, weights.output_weight.shape[1])
        residual, uvqk, v, q, k = _Project.apply(x.contiguous(), None, *weights[:4], call)
        return _FusedProjection(residual, uvqk, v, q, k, call=call).saved_as_asked()

    def project_keys(self, x: Tensor, rows: Tensor, weights: LayerWeights, settings: LayerSettings) -> Projection:
        call = self._call(x, weights, settings)
        call.first = 0
        residual, vk, v, k = _Project.apply(x.contiguous(), rows, *weights.for_keys()[:4], call)
        return _FusedProjection(residual, vk, v, k[:0], k, call=call).saved_as_asked()

    def attend(self, attention: Attention, projection: Projection, mask: JaggedMask, scale: float) -> Tensor:
        assert isinstance(projection, _FusedProjection)
        q, k, v = projection.q, projection.k, projection.v
        # A subclass of either may use Q, K and V in other ways, and their gradients would then have to be added up.
        if type(self) is FusedOps and type(attention) is TritonAttention and attention.uses_hopper(q.device, q.dtype):
            from recbench.kernels.hopper.launch import FUSED_HEAD_DIMS

            if len(q) and q.shape[2] in FUSED_HEAD_DIMS:
                with projection.saving:
                    return _Attend.apply(q, k, v, projection.u, mask, scale, projection.call)
        return super().attend(attention, projection, mask, scale)

    def output(
        self, attended: Tensor, projection: Projection, weights: LayerWeights, settings: LayerSettings
    ) -> Tensor:
        assert isinstance(projection, _FusedProjection)
        return _Output.apply(attended.contiguous(), projection.u, projection.residual, *weights[4:], projection.call)

    def embed(self, terms: Sequence[Term], dropout: float, dtype: torch.dtype) -> Tensor:
        return embed(terms, dropout, dtype)

    def check(self, device: torch.device, width: int, inner: int, dtype: torch.dtype) -> None:
        require_triton(device, "FusedOps", _FIX)
        require_triton_dtype(dtype, "FusedOps", _FIX)
        self.check_widths(width, inner)

    def check_widths(self, width: int, inner: int) -> None:
        for name, size in ("a width", width), ("heads × head_dim", inner):
            if size > MAX_WIDTH:
                raise UsageError(f"FusedOps takes {name} of up to {MAX_WIDTH}, not {size}. {_FIX}.")

    def check_fp8(self, device: torch.device, width: int, inner: int, dtype: torch.dtype) -> None:
        if not has_fp8(device):
            name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
            raise UsageError(f"FP8 needs a GPU since Ada or Hopper, and this run is on {name}. Remove model.fp8.")
        self.check_fp8_model(width, inner, dtype)

    def check_fp8_model(self, width: int, inner: int, dtype: torch.dtype) -> None:
        if dtype.itemsize != 2:
            raise UsageError("With model.fp8, the rest of the layer is in bf16. Set trainer.precision to bf16-mixed.")
        for name, size in ("the width", width), ("each rank's heads × head_dim", inner):
            if size % _FP8_MULTIPLE:
                raise UsageError(f"FP8 needs {name} to be a multiple of {_FP8_MULTIPLE}, not {size}. Remove model.fp8.")

    def _call(self, x: Tensor, weights: LayerWeights, settings: LayerSettings) -> "_Call":
        device = x.device.type
        require_triton_dtype(x.dtype, "FusedOps", _FIX)
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        products = Products(self.launch, dtype, x.device)
        if settings.fp8 and len(x):
            settings.fp8.prepare()
            products = Fp8Products(self.launch, dtype, x.device, settings.fp8)
        inner = len(weights.attention_norm_weight)
        return _Call(self.launch, settings, products, inner, first=inner)


@dataclass
class _Gradient:
    """That of W1's product. The backward passes fill it in, a part at a time from the left."""

    operand: Operand
    sums: list[Tensor]
    """Of the parts that have their rows. They make up b1's gradient."""


@dataclass
class _Call:
    """What the functions share in one pass through a layer. Checkpoints could not free an activation kept here."""

    launch: Launcher
    settings: LayerSettings
    products: Products
    inner: int
    first: int
    """V's first column in W1's product, which has U before it unless it is for the keys alone."""
    in_place: bool = False
    gradient: _Gradient | None = None

    @property
    def dropped(self) -> int:
        return dropped_draws(self.settings.dropout)

    def operand(self, role: Role, written: Operand) -> tuple[Operand, tuple[Tensor | None, Tensor | None]]:
        """From the rows that a kernel wrote: a forward product's operand, and what the backward pass keeps of it."""
        if not self.settings.selective:
            self.products.transpose(written)
        operand = self.products.operand(role, written)
        return operand, (None, operand.kept[1]) if self.settings.selective else operand.kept


@dataclass
class _FusedProjection(Projection):
    """`u` is all of W1's product, before any SiLU. `residual` may be a copy of x that becomes the layer's result."""

    call: _Call = field(kw_only=True)

    def saved_as_asked(self) -> "_FusedProjection":
        call = self.call
        if call.settings.selective and not call.settings.meta:
            self.saving = rebuilding(self.v, partial(call.products.silu, self.u[:, call.first :], call.inner))
        return self


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, rows: Tensor | None, weight: Tensor, bias: Tensor, w1: Tensor, b1: Tensor, call: _Call
    ) -> Any:
        """With `rows`, the residual has only those."""
        settings, products = call.settings, call.products
        # Other ranks' rows come with other scales, so a split layer casts them once it has them all.
        normed = products.room(Role.NORMED if settings.exchange.ranks == 1 else None, *x.shape)
        copy, statistics = torch.empty_like(x) if call.in_place else None, _pairs(x)
        outputs = copy, statistics, normed.rows, *normed.scaling
        call.launch(
            "norm_forward", x, x, weight, bias, *outputs, EPS=settings.eps, BF16=products.dtype == torch.bfloat16
        )
        normed, kept = call.operand(Role.NORMED, normed._replace(rows=settings.exchange.gather(normed.rows)))
        matrix, b1 = products.operand(Role.W1, Operand(w1)), b1.to(products.dtype)
        if settings.meta:
            uvqk = products.linear(normed, matrix, b1)
            vqk = uvqk[:, call.first :]
        else:
            uvqk, vqk = products.activated(normed, matrix, b1, call.first, call.inner)
        ctx.save_for_backward(x, rows, weight, bias, statistics, uvqk, *matrix.kept, *kept)
        ctx.call = call
        # U's gradient comes in `call.gradient`. The residual's makes autograd wait for it.
        ctx.mark_non_differentiable(uvqk)
        ctx.set_materialize_grads(False)
        residual = x.index_select(0, rows) if rows is not None else x.detach() if copy is None else copy
        return residual, uvqk, *vqk.unflatten(1, (-1, settings.heads, call.inner // settings.heads)).unbind(1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_residual: Tensor | None, _: None, *d_vqk: Tensor | None) -> tuple[Tensor | None, ...]:
        x, rows, weight, bias, statistics, uvqk, w1, w1_inverse, normed, normed_inverse = ctx.saved_tensors
        call, products, exchange = ctx.call, ctx.call.products, ctx.call.settings.exchange
        d_uvqk, d_b1 = _finish_gradient(call, uvqk, d_vqk)

        d_normed = exchange.gather_adjoint(products.input_gradient(d_uvqk, w1, w1_inverse))
        dx, sums = _over(d_normed, x.dtype), _sums(call.launch.programs("norm_backward", x), 2, x)
        rebuilt = torch.empty_like(d_normed) if normed is None else None
        added = None if d_residual is None or rows is not None else d_residual.contiguous()
        call.launch("norm_backward", x, d_normed, added, x, weight, bias, statistics, dx, sums, rebuilt)
        if d_residual is not None and rows is not None:
            dx.index_add_(0, rows, d_residual)
        if normed is None:
            normed = products.kept_again(Role.NORMED, exchange.gather(rebuilt), normed_inverse)
        d_w1 = products.weight_gradient(d_uvqk, normed, normed_inverse)
        if call.settings.fp8:
            call.settings.fp8.end_step()
        return dx, None, *sums.sum(0).unbind(), d_w1, d_b1, None


def _finish_gradient(call: _Call, uvqk: Tensor, d_vqk: Sequence[Tensor | None]) -> tuple[Operand, Tensor]:
    """That of W1's product, and that of b1."""
    products, inner, (gradient, call.gradient) = call.products, call.inner, (call.gradient, None)
    parts = [*[None] * bool(call.first), *d_vqk]
    if call.settings.meta and not call.settings.fp8 and (whole := _side_by_side(parts)) is not None:
        return Operand(whole), products.convert(whole, None)
    operand, sums = (gradient.operand, gradient.sums) if gradient else (products.room(Role.D_UVQK, *uvqk.shape), [])
    if sums:
        products.transpose(operand.columns(0, len(sums) * inner))
    for part in range(len(sums), len(parts)):
        start, stop = part * inner, (part + 1) * inner
        before_silu = None if call.settings.meta else uvqk[:, start:stop]
        sums.append(products.convert(_rows(parts[part], uvqk, inner), operand.columns(start, stop), before_silu))
    return products.operand(Role.D_UVQK, operand), torch.cat(sums)


class _Attend(torch.autograd.Function):
    """Hopper's attention, whose backward pass takes its gradients on through the SiLU, and into `call.gradient`."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, uvqk: Tensor, mask: JaggedMask, scale: float, call: _Call
    ) -> Tensor:
        from recbench.kernels.hopper.launch import output

        ctx.save_for_backward(q, k, v, uvqk)
        ctx.call, ctx.settings = call, (mask, q.shape[2] ** -0.5, scale)
        with counted_attention(q, mask, backward=False):
            return output(q, k, v, *ctx.settings)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[None, ...]:
        from recbench.kernels.hopper.launch import gradients_into

        (q, k, v, uvqk), call, gradient = ctx.saved_tensors, ctx.call, ctx.call.gradient
        out, before_silu = (each.unflatten(1, (4, *q.shape[1:]))[:, 1:] for each in (gradient.operand.rows, uvqk))
        target = out, None if call.settings.meta else before_silu, *gradient.operand.scaling
        with counted_attention(q, ctx.settings[0], backward=True):
            gradient.sums += gradients_into(q, k, v, aligned(d_out), *ctx.settings, *target).flatten(1).unbind()
        return (None,) * 7


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        attended: Tensor,
        uvqk: Tensor,
        residual: Tensor,
        weight: Tensor,
        bias: Tensor,
        w2: Tensor,
        call: _Call,
    ) -> Tensor:
        settings, products, exchange = call.settings, call.products, call.settings.exchange
        # Drawn on the device: no copy or sync, and a checkpoint draws the same again.
        seed = torch.randint(2**63 - 1, (1,), device=uvqk.device) if call.dropped else None
        gated, statistics = products.room(Role.GATED, len(attended), w2.shape[1]), _pairs(attended)
        tensors = attended, uvqk, weight, bias, seed, statistics
        _gate("gate_forward", call, attended, *tensors, gated.rows, *gated.scaling, EPS=settings.eps)
        (gated, kept), matrix = call.operand(Role.GATED, gated), products.operand(Role.W2, Operand(w2))
        ctx.save_for_backward(*tensors, *matrix.kept, *kept)
        ctx.call = call
        if exchange.ranks > 1:
            return residual + exchange.reduce(products.linear(gated, matrix))
        if call.in_place:
            ctx.mark_dirty(residual)
        return products.added(gated, matrix, residual)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        attended, uvqk, weight, bias, seed, statistics, w2, w2_inverse, gated, gated_inverse = ctx.saved_tensors
        call, products, d_out = ctx.call, ctx.call.products, d_out.contiguous()
        d_product = call.settings.exchange.reduce_adjoint(d_out.to(products.dtype))
        d_product = products.operand(Role.D_OUT, Operand(d_product))
        d_gated = products.input_gradient(d_product, w2, w2_inverse)

        d_attended = torch.empty_like(attended) if call.settings.meta else _over(d_gated, attended.dtype)
        sums = _sums(call.launch.programs("gate_backward", attended), 3, attended)
        d_uvqk, rebuilt = products.room(Role.D_UVQK, *uvqk.shape), torch.empty_like(d_gated) if gated is None else None
        inputs = d_gated, attended, uvqk, weight, bias, seed, statistics
        _gate("gate_backward", call, attended, *inputs, d_attended, sums, rebuilt, d_uvqk.rows, *d_uvqk.scaling)
        d_weight, d_bias, u_sum = sums.sum(0)
        call.gradient = _Gradient(d_uvqk, [u_sum])
        # Free `d_gated` before FP8 copies `rebuilt`, or recompute would raise the peak instead of lowering it.
        del inputs, d_gated
        if gated is None:
            gated = products.kept_again(Role.GATED, rebuilt, gated_inverse)
        d_w2 = products.weight_gradient(d_product, gated, gated_inverse)
        return d_attended, None, d_out, d_weight, d_bias, d_w2, None


def _gate(name: str, call: _Call, like: Tensor, *tensors: Tensor | None, **constants: Any) -> None:
    exchange = call.settings.exchange
    constants |= {"META": call.settings.meta, "DROPPED": call.dropped, "APPROXIMATE": call.products.approximate}
    constants["BF16"] = call.products.dtype == torch.bfloat16
    launch = partial(call.launch, name, like, *tensors, **constants)
    if exchange.ranks == 1:
        launch(None, MEANS="own")
    else:
        means = _pairs(like)
        launch(means, MEANS="write")
        launch(exchange.average(means), MEANS="read")


def _pairs(like: Tensor) -> Tensor:
    return like.new_empty(like.shape[0], 2, dtype=torch.float32)


def _sums(programs: int, parts: int, like: Tensor) -> Tensor:
    return like.new_empty(programs, parts, like.shape[1], dtype=torch.float32)


def _over(spent: Tensor, dtype: torch.dtype) -> Tensor:
    """Room for a kernel's result. It reads each row before it writes it, so its input's memory will do."""
    return spent if spent.dtype == dtype else torch.empty_like(spent, dtype=dtype)


def _rows(gradient: Tensor | None, uvqk: Tensor, inner: int) -> Tensor:
    """That of V, Q or K as dense rows, which may be any distance apart."""
    if gradient is None:  # Nothing used it.
        return uvqk.new_zeros(len(uvqk), inner)
    rows = gradient.flatten(1)
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _side_by_side(parts: Sequence[Tensor | None]) -> Tensor | None:
    """The tensor of which they are the columns, if there is one."""
    if (first := parts[0]) is None or first._base is None or not first._base.is_contiguous():
        return None
    whole = first._base.flatten(1)
    if whole.shape != (len(first), len(parts) * first.shape[1] * first.shape[2]):
        return None
    wanted = whole.unflatten(1, (len(parts), *first.shape[1:])).unbind(1)
    same = all(part is not None and part.is_set_to(each) for part, each in zip(parts, wanted, strict=True))
    return whole if same else None
