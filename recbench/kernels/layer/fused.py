"""The layer's ops as two autograd functions, each a cuBLAS product with Triton kernels around it."""

from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from recbench.counts import Count, counted
from recbench.errors import UsageError
from recbench.kernels.devices import multiprocessors, require_triton, require_triton_dtype
from recbench.kernels.layer.ops import LayerOps, LayerSettings, LayerWeights, Projection, rebuilding

MAX_WIDTH = 8192
_MAX_WARPS = 16
_STAGED_BYTES = 8192
"""For each input. Six of them fit the shared memory of every GPU since Ampere."""
_FIX = "Set model.ops to PlainOps"
_DROPOUT_LEVELS = 2**16


class Tuning(NamedTuple):
    programs_per_sm: int
    """For a tile of 1,024 elements, and in inverse proportion for others. Each takes every so many tiles."""
    stages: int
    """Above 1, a program copies tiles to shared memory ahead of their use."""
    tile: int = 256
    """Elements, unless one row is wider. With several rows in a tile, the compiler moves values between threads."""
    elements_per_thread: int = 8


# A backward program writes a row of partial sums, so they are only as many as can be resident at once.
TUNINGS = {
    "norm_forward": Tuning(64, 3),
    "silu_forward": Tuning(256, 1),
    "gate_forward": Tuning(64, 3),
    "gate_backward": Tuning(4, 3),
    "silu_backward": Tuning(4, 3),
    "norm_backward": Tuning(4, 3),
}


class _Kind(NamedTuple):
    line: str
    """Its name in the breakdown."""
    share_of_uvqk: float
    """What it touches of that, and of its gradient."""


_KINDS = {"norm": _Kind("layer norm", 0), "silu": _Kind("SiLU", 3 / 4), "gate": _Kind("gate", 1 / 4)}


class _Shape(NamedTuple):
    most_programs: int
    rows: int
    options: dict[str, Any]


class Launcher:
    """Launches the layer's kernels, in shapes that do not depend on the batch, so that none is compiled twice.

    A kernel's tokens, width, dtype and device are those of `like`, which is [tokens, width].
    """

    def programs(self, name: str, like: Tensor) -> int:
        return _programs(_shape_for(name, like), like)

    def __call__(self, name: str, like: Tensor, *tensors: Tensor | None, programs: int = 0, **constants: Any) -> None:
        if tokens := like.shape[0]:
            shape = _shape_for(name, like)
            count = None if constants.get("MEANS") == "write" else partial(_count, name, like, tensors)
            with counted(_KINDS[name.partition("_")[0]].line, count):
                _kernel(name)[(programs or _programs(shape, like),)](*tensors, tokens, **constants, **shape.options)


def _count(name: str, like: Tensor, tensors: tuple[Tensor | None, ...]) -> Count:
    uvqk, share = (len(like), 4 * like.shape[1]), _KINDS[name.partition("_")[0]].share_of_uvqk
    return Count(sum(each.nbytes * (share if each.shape == uvqk else 1) for each in tensors if each is not None))


def _programs(shape: _Shape, like: Tensor) -> int:
    return min(shape.most_programs, -(-like.shape[0] // shape.rows))


def _shape_for(name: str, like: Tensor) -> _Shape:
    return _shape(TUNINGS[name], like.shape[1], like.itemsize, like.device)


@cache
def _shape(tuning: Tuning, width: int, itemsize: int, device: torch.device) -> _Shape:
    block = max(8, 1 << (width - 1).bit_length())
    if device.type == "cuda":
        tile = max(block, tuning.tile)
        programs = multiprocessors(device) * max(1, tuning.programs_per_sm * 1024 // tile)
    else:  # Triton's interpreter takes as long for any tile.
        tile, programs = max(block, 1024), 3
    options = {
        "WIDTH": width,
        "BLOCK": block,
        "ROWS": tile // block,
        "STAGES": min(tuning.stages, 1 + _STAGED_BYTES // (tile * itemsize)),
        "num_warps": min(_MAX_WARPS, max(1, tile // (32 * tuning.elements_per_thread))),
        # Left to the compiler, a value rebuilt in the backward pass could be rounded unlike the original.
        "enable_fp_fusion": False,
    }
    return _Shape(programs, tile // block, options)


@cache
def _kernel(name: str) -> Any:
    """Triton is imported late, as a machine without a GPU need not have it."""
    from recbench.kernels.layer import triton_kernels

    return getattr(triton_kernels, name)


class FusedOps(LayerOps):
    """Three Triton kernels in each direction. Its `output` takes only what its own `project` made."""

    compilable = False
    launch = Launcher()

    def project(self, x: Tensor, weights: LayerWeights, settings: LayerSettings) -> Projection:
        device = x.device.type
        require_triton_dtype(x.dtype, "FusedOps", _FIX)
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        call = _Call(self.launch, settings, dtype, approximate=x.is_cuda and dtype.itemsize == 2)
        residual, uvqk, v, q, k = _Project.apply(x.contiguous(), *weights[:4], call)
        projection = _FusedProjection(residual, uvqk, v, q, k, call=call)
        if settings.selective:
            projection.saving = rebuilding(v, partial(_activate, uvqk, call))
        return projection

    def output(
        self, attended: Tensor, projection: Projection, weights: LayerWeights, settings: LayerSettings
    ) -> Tensor:
        assert isinstance(projection, _FusedProjection)
        return _Output.apply(attended.contiguous(), projection.u, projection.residual, *weights[4:], projection.call)

    def check(self, device: torch.device, width: int, inner: int, dtype: torch.dtype) -> None:
        require_triton(device, "FusedOps", _FIX)
        require_triton_dtype(dtype, "FusedOps", _FIX)
        self.check_widths(width, inner)

    def check_widths(self, width: int, inner: int) -> None:
        for name, size in ("a width", width), ("heads × head_dim", inner):
            if size > MAX_WIDTH:
                raise UsageError(f"FusedOps takes {name} of up to {MAX_WIDTH}, not {size}. {_FIX}.")


@dataclass
class _Call:
    """What the two functions share in one pass through a layer. Checkpoints could not free an activation kept here."""

    launch: Launcher
    settings: LayerSettings
    dtype: torch.dtype
    """Of the products."""
    approximate: bool
    begun: tuple[Tensor, Tensor] | None = None
    """The gradient of UVQK and its partial sums, once the output's backward pass has filled in U's part of them."""

    @property
    def dropped(self) -> int:
        return min(round(self.settings.dropout * _DROPOUT_LEVELS), _DROPOUT_LEVELS - 1)


@dataclass
class _FusedProjection(Projection):
    """`u` is all of UVQK before the SiLU, and `residual` a copy of x that becomes the layer's result."""

    call: _Call = field(kw_only=True)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, w1: Tensor, b1: Tensor, call: _Call) -> Any:
        settings = call.settings
        normed, residual, statistics = torch.empty_like(x, dtype=call.dtype), torch.empty_like(x), _pairs(x)
        call.launch("norm_forward", x, x, weight, bias, normed, residual, statistics, EPS=settings.eps)
        normed, w1 = settings.exchange.gather(normed), w1.to(call.dtype)
        uvqk = torch.addmm(b1.to(call.dtype), normed, w1.t())
        ctx.save_for_backward(x, weight, bias, statistics, w1, uvqk, None if settings.selective else normed)
        ctx.call = call
        del normed
        # U's gradient comes in `call.begun`. The residual's makes autograd wait for it.
        ctx.mark_non_differentiable(uvqk)
        ctx.set_materialize_grads(False)
        return residual, uvqk, *_activate(uvqk, call).unbind()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_residual: Tensor, _: None, *d_vqk: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, bias, statistics, w1, uvqk, normed = ctx.saved_tensors
        call, exchange = ctx.call, ctx.call.settings.exchange
        (d_uvqk, uvqk_sums), call.begun = call.begun, None
        dv, dq, dk = (_rows(gradient, uvqk) for gradient in d_vqk)
        strides = {"DV_STRIDE": dv.stride(0), "DQ_STRIDE": dq.stride(0), "DK_STRIDE": dk.stride(0)}
        tensors = uvqk, dv, dq, dk, d_uvqk, uvqk_sums
        call.launch("silu_backward", dv, *tensors, programs=uvqk_sums.shape[0], APPROXIMATE=call.approximate, **strides)

        d_normed = exchange.gather_adjoint(d_uvqk.mm(w1))
        dx, sums = _over(d_normed, x.dtype), _sums(call.launch.programs("norm_backward", x), 2, x)
        rebuilt = torch.empty_like(d_normed) if normed is None else None
        inputs = d_normed, d_residual.contiguous(), x, weight, bias, statistics
        call.launch("norm_backward", x, *inputs, dx, sums, rebuilt)
        d_w1 = d_uvqk.t().mm(exchange.gather(rebuilt) if normed is None else normed)
        return dx, *sums.sum(0).unbind(), d_w1, uvqk_sums.sum(0).flatten(), None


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
        settings, exchange = call.settings, call.settings.exchange
        # Drawn on the device: no copy or sync, and a checkpoint draws the same again.
        seed = torch.randint(2**63 - 1, (1,), device=uvqk.device) if call.dropped else None
        gated, statistics = torch.empty_like(attended, dtype=call.dtype), _pairs(attended)
        _gate("gate_forward", call, attended, attended, uvqk, weight, bias, seed, gated, statistics, EPS=settings.eps)
        w2 = w2.to(call.dtype)
        ctx.save_for_backward(attended, uvqk, weight, bias, seed, statistics, w2, None if settings.selective else gated)
        ctx.call = call
        ctx.mark_dirty(residual)
        if exchange.ranks == 1 and residual.dtype == call.dtype:
            return residual.addmm_(gated, w2.t())
        return residual.add_(exchange.reduce(gated.mm(w2.t())))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        attended, uvqk, weight, bias, seed, statistics, w2, gated = ctx.saved_tensors
        call, d_out = ctx.call, d_out.contiguous()
        d_product = call.settings.exchange.reduce_adjoint(d_out.to(call.dtype))
        d_gated = d_product.mm(w2)

        programs = call.launch.programs("gate_backward", attended)
        d_attended, d_uvqk = _over(d_gated, attended.dtype), torch.empty_like(uvqk)
        norm_sums, uvqk_sums = _sums(programs, 2, attended), _sums(programs, 4, attended)
        rebuilt = torch.empty_like(d_gated) if gated is None else None
        inputs = d_gated, attended, uvqk, weight, bias, seed, statistics
        _gate("gate_backward", call, attended, *inputs, d_attended, d_uvqk, norm_sums, uvqk_sums, rebuilt)
        call.begun = d_uvqk, uvqk_sums
        d_w2 = d_product.t().mm(rebuilt if gated is None else gated)
        return d_attended, None, d_out, *norm_sums.sum(0).unbind(), d_w2, None


def _activate(uvqk: Tensor, call: _Call) -> Tensor:
    """The SiLU of V, Q and K: [3, tokens, heads, head_dim]."""
    tokens, inner, heads = uvqk.shape[0], uvqk.shape[1] // 4, call.settings.heads
    activated = uvqk.new_empty(3, tokens, heads, inner // heads)
    call.launch("silu_forward", uvqk[:, :inner], uvqk, activated, APPROXIMATE=call.approximate)
    return activated


def _gate(name: str, call: _Call, like: Tensor, *tensors: Tensor | None, **constants: Any) -> None:
    exchange = call.settings.exchange
    launch = partial(call.launch, name, like, *tensors, DROPPED=call.dropped, APPROXIMATE=call.approximate)
    if exchange.ranks == 1:
        launch(None, MEANS="own", **constants)
    else:
        means = _pairs(like)
        launch(means, MEANS="write", **constants)
        launch(exchange.average(means), MEANS="read", **constants)


def _pairs(like: Tensor) -> Tensor:
    return like.new_empty(like.shape[0], 2, dtype=torch.float32)


def _sums(programs: int, parts: int, like: Tensor) -> Tensor:
    return like.new_empty(programs, parts, like.shape[1], dtype=torch.float32)


def _over(spent: Tensor, dtype: torch.dtype) -> Tensor:
    """Room for a kernel's result. It reads each row before it writes it, so its input's memory will do."""
    return spent if spent.dtype == dtype else torch.empty_like(spent, dtype=dtype)


def _rows(gradient: Tensor | None, uvqk: Tensor) -> Tensor:
    """That of V, Q or K as dense rows, which may be any distance apart."""
    if gradient is None:  # The attention did not use it.
        return uvqk.new_zeros(uvqk.shape[0], uvqk.shape[1] // 4)
    rows = gradient.flatten(1)
    return rows if rows.stride(1) == 1 else rows.contiguous()
