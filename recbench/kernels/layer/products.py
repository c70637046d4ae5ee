"""The fused layer's matrix products in both passes, and their operands: in the layer's dtype, or in FP8."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from recbench.counts import FP8, Count, counted
from recbench.kernels.devices import is_hopper, multiprocessors
from recbench.kernels.layer.fp8 import Role, Scale, Scales
from recbench.kernels.layer.launch import TOKEN_MULTIPLE, Launcher


class _Converting(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    programs_per_sm: int


_PLAIN, _TRANSPOSING = _Converting(8, 256, 4, 3, 8), _Converting(128, 64, 8, 1, 64)


class Operand(NamedTuple):
    """cuBLAS reads FP8 only along the dimension that is summed over, and the backward pass sums over the other."""

    rows: Tensor
    """[tokens, width]"""
    transposed: Tensor | None = None
    """For FP8: [width, tokens], and then zeros."""
    scale: Scale | None = None

    @property
    def scaling(self) -> tuple[Tensor | None, Tensor | None]:
        """What a kernel that writes it takes: the factor and the peak."""
        return (None, None) if self.scale is None else (self.scale.factor, self.scale.peak)

    @property
    def kept(self) -> tuple[Tensor | None, Tensor | None]:
        """What the backward pass needs of it."""
        return (self.rows, None) if self.scale is None else (self.transposed, self.scale.inverse)

    def columns(self, start: int, stop: int) -> "Operand":
        transposed = None if self.transposed is None else self.transposed[start:stop]
        return Operand(self.rows[:, start:stop], transposed, self.scale)


class Products:
    """In `dtype`. They are cuBLAS's, but for those that Hopper's own kernel can follow with a SiLU or a residual."""

    def __init__(self, launch: Launcher, dtype: torch.dtype, device: torch.device) -> None:
        self.launch, self.dtype, self.device = launch, dtype, device
        self.approximate = device.type == "cuda" and dtype.itemsize == 2

    def room(self, role: Role | None, tokens: int, width: int) -> Operand:
        """For a kernel to write an operand to. What it wrote goes through `operand`."""
        return Operand(torch.empty(tokens, width, dtype=self.dtype, device=self.device))

    def operand(self, role: Role, values: Operand) -> Operand:
        return Operand(values.rows.to(self.dtype))

    def kept_again(self, role: Role, rebuilt: Tensor, inverse: Tensor | None) -> Tensor:
        """What would have been `kept` of an operand, from its values in `dtype`."""
        return rebuilt

    def linear(self, x: Operand, weight: Operand, bias: Tensor | None = None) -> Tensor:
        return x.rows.mm(weight.rows.t()) if bias is None else torch.addmm(bias, x.rows, weight.rows.t())

    def input_gradient(self, d_out: Operand, weight: Tensor, inverse: Tensor | None) -> Tensor:
        """This and the next take what was `kept` of the forward pass's operand."""
        return d_out.rows.mm(weight)

    def weight_gradient(self, d_out: Operand, x: Tensor, inverse: Tensor | None) -> Tensor:
        return d_out.rows.t().mm(x)

    def activated(self, x: Operand, weight: Operand, bias: Tensor, first: int, inner: int) -> tuple[Tensor, Tensor]:
        """x·weightᵀ + bias, and the SiLU of its columns from `first` on, which are parts of `inner` each."""
        if self._has_epilogue(x.rows.shape[1], inner):
            out, activated = (self.room(None, len(x.rows), len(bias) - skipped).rows for skipped in (0, first))
            return self._with_epilogue(x, weight, out, bias=bias, activated=activated), activated
        out = self.linear(x, weight, bias)
        return out, self.silu(out[:, first:], inner)

    def silu(self, x: Tensor, inner: int) -> Tensor:
        out, parts = x.new_empty(x.shape), x.shape[1] // inner
        self.launch("silu_forward", x[:, :inner], x, out, STRIDE=x.stride(0), PARTS=parts, APPROXIMATE=self.approximate)
        return out

    def adds_in_place(self, residual: Tensor, inputs: int) -> bool:
        """Whether `added` overwrites the residual, as cuBLAS does."""
        return residual.dtype == self.dtype and not self._has_epilogue(inputs, residual.shape[1])

    def added(self, x: Operand, weight: Operand, residual: Tensor) -> Tensor:
        """x·weightᵀ + residual"""
        if self.adds_in_place(residual, x.rows.shape[1]):
            return residual.addmm_(x.rows, weight.rows.t())
        if residual.dtype == self.dtype and self._has_epilogue(x.rows.shape[1], residual.shape[1]):
            return self._with_epilogue(x, weight, torch.empty_like(residual), residual=residual)
        return residual + self.linear(x, weight)

    def convert(self, x: Tensor, into: Operand | None, before_silu: Tensor | None = None) -> Tensor:
        """Writes a gradient, times SiLU'(before_silu), into an operand of that one's strides. Returns its sum."""
        sums = self._convert(x, into, before_silu, summing=True)
        assert sums is not None
        return sums.sum(0)

    def transpose(self, operand: Operand) -> None:
        """For an operand of which a kernel wrote only the rows. A kernel of whole rows would take longer for it."""
        if operand.transposed is not None:
            self._convert(operand.rows, None, transposed=operand.transposed)

    def _convert(
        self,
        x: Tensor,
        into: Operand | None,
        before_silu: Tensor | None = None,
        transposed: Tensor | None = None,
        summing: bool = False,
    ) -> Tensor | None:
        out, transposed = (into.rows, into.transposed) if into else (None, transposed)
        (tokens, width), shape = x.shape, _PLAIN if transposed is None else _TRANSPOSING
        rows = shape.rows if x.is_cuda else TOKEN_MULTIPLE
        across = -(-width // shape.columns)
        down = min(-(-tokens // rows), max(1, multiprocessors(x.device) * shape.programs_per_sm // across))
        sums = x.new_empty(down, width, dtype=torch.float32) if summing else None
        if tokens:
            tensors = x, before_silu, sums, out, transposed
            self.launch.run(
                "triton_operands.convert",
                (across, down),
                "SiLU" if before_silu is not None else "casts and copies",
                lambda: Count(sum(each.nbytes for each in tensors if each is not None)),
                *tensors,
                *(into.scaling if into else (None, None)),
                tokens,
                X_STRIDE=x.stride(0),
                STRIDE=0 if out is None else out.stride(0),
                BF16=self.dtype == torch.bfloat16,
                APPROXIMATE=self.approximate,
                WIDTH=width,
                ROWS=rows,
                COLUMNS=shape.columns,
                STAGES=shape.stages,
                num_warps=shape.warps,
            )
        return sums

    def _has_epilogue(self, inputs: int, outputs: int) -> bool:
        if not (is_hopper(self.device) and self.dtype.itemsize == 2):
            return False
        from recbench.kernels.hopper.product import fits

        return fits(inputs, outputs)

    def _with_epilogue(self, x: Operand, weight: Operand, out: Tensor, **epilogue: Tensor) -> Tensor:
        from recbench.kernels.hopper.product import multiply

        def count() -> Count:
            size = sum(each.nbytes for each in (x.rows, weight.rows, out, *epilogue.values()))
            dtype = FP8 if x.scale else str(self.dtype).removeprefix("torch.")
            return Count(size, 2 * len(out) * weight.rows.numel(), dtype)

        with counted("matrix products", count):
            multiply(x.rows, weight.rows, out, (x.kept[1], weight.kept[1]), **epilogue)
        return out


class Fp8Products(Products):
    """The results are still in `dtype`."""

    def __init__(self, launch: Launcher, dtype: torch.dtype, device: torch.device, scales: Scales) -> None:
        super().__init__(launch, dtype, device)
        self.scales = scales

    def room(self, role: Role | None, tokens: int, width: int) -> Operand:
        if role is None or not self.scales.knows(role):
            return super().room(role, tokens, width)
        return self._room(role, tokens, width, self.scales.of(role))

    def operand(self, role: Role, values: Operand) -> Operand:
        if values.scale is not None:
            return values
        cast = self._room(role, len(values.rows), values.rows.shape[1], self.scales.of(role, values.rows))
        self._convert(values.rows, cast)
        return cast

    def kept_again(self, role: Role, rebuilt: Tensor, inverse: Tensor | None) -> Tensor:
        assert inverse is not None
        cast = self._room(role, len(rebuilt), rebuilt.shape[1], Scale(1 / inverse, inverse, None))
        self._convert(rebuilt, cast)
        return cast.transposed  # type: ignore[return-value]

    def linear(self, x: Operand, weight: Operand, bias: Tensor | None = None) -> Tensor:
        return _scaled(x.rows, x.kept[1], weight.rows, weight.kept[1], self.dtype, bias)

    def input_gradient(self, d_out: Operand, weight: Tensor, inverse: Tensor | None) -> Tensor:
        return _scaled(d_out.rows, d_out.kept[1], weight[:, : d_out.rows.shape[1]], inverse, self.dtype)

    def weight_gradient(self, d_out: Operand, x: Tensor, inverse: Tensor | None) -> Tensor:
        # The tensor cores' own sums lose too many digits over a whole batch.
        return _scaled(*d_out.kept, x, inverse, torch.float32, fast=False)

    def adds_in_place(self, residual: Tensor, inputs: int) -> bool:
        return False

    def _room(self, role: Role, tokens: int, width: int, scale: Scale) -> Operand:
        shapes = (tokens, width), (width, tokens + -tokens % TOKEN_MULTIPLE)
        rows, transposed = (torch.empty(shape, dtype=role.dtype, device=self.device) for shape in shapes)
        return Operand(rows, transposed, scale)


def fp8_passes(weight: Tensor, has_bias: bool, most_rows: int, dtype: torch.dtype) -> Callable[[int], None]:
    """For `load_product_kernels`."""
    (outputs, inputs), one = weight.shape, weight.new_ones((), dtype=torch.float32)
    matrix, bias = torch.zeros_like(weight, dtype=Role.W1.dtype), weight.new_zeros(outputs, dtype=dtype)
    x = weight.new_zeros(most_rows + TOKEN_MULTIPLE, inputs, dtype=Role.NORMED.dtype)
    d_out = weight.new_zeros(most_rows + TOKEN_MULTIPLE, outputs, dtype=Role.D_OUT.dtype)

    def run(rows: int) -> None:
        padded = rows + -rows % TOKEN_MULTIPLE
        _scaled(x[:rows], one, matrix, one, dtype, bias if has_bias else None)
        _scaled(d_out[:rows], one, matrix.view(inputs, outputs), one, dtype)
        _scaled(d_out[:padded].view(-1, padded), one, x[:padded].view(-1, padded), one, torch.float32, fast=False)

    return run


def _scaled(
    left: Tensor | None,
    left_inverse: Tensor | None,
    right: Tensor,
    right_inverse: Tensor | None,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    fast: bool = True,
) -> Tensor:
    """left·rightᵀ"""
    assert left is not None and left_inverse is not None and right_inverse is not None  # noqa: PT018
    return torch._scaled_mm(left, right.t(), left_inverse, right_inverse, bias, out_dtype=dtype, use_fast_accum=fast)
