"""What torch's operators do: each one's kind and, from the shapes that a trace has of its inputs, its FLOPs and bytes.

A count is the least that the operator can do, so whatever the shapes leave open is taken at its smallest.
"""

import math
from collections.abc import Callable
from itertools import zip_longest
from typing import Any, NamedTuple

from recbench.counts import FP8, LOOKUP, Count

PRODUCT, ATTENTION, ELEMENTWISE, COPY = "matrix products", "attention", "elementwise", "casts and copies"
REDUCTION, NORMALIZATION, INDEXING, SORTING = "reductions", "normalization", "indexing", "sorting"

_DTYPES = {"c10::BFloat16": ("bfloat16", 2), "c10::Half": ("float16", 2), "float": ("float32", 4)}
_DTYPES |= {"double": ("float64", 8), "long int": ("int64", 8), "int": ("int32", 4), "short int": ("int16", 2)}
_DTYPES |= {"bool": ("bool", 1), "unsigned char": ("uint8", 1), "signed char": ("int8", 1)}
_DTYPES |= {"c10::Float8_e4m3fn": (FP8, 1), "c10::Float8_e5m2": (FP8, 1)}


class _Input(NamedTuple):
    shape: list[int]
    dtype: str
    itemsize: int
    bytes: int
    """An expanded dimension has one element in memory."""


_Counter = Callable[[list[_Input], list[str]], Count]
"""From the tensors, and every argument as text."""


class _Operator(NamedTuple):
    kind: str
    counter: _Counter | None
    tensors: int | None
    """The most that it takes. One more is an `out=`."""


def _product(inputs: list[_Input], _: list[str]) -> Count:
    left, right = inputs[-2:]
    out = math.prod(left.shape[:-1]) * right.shape[-1]
    return Count(sum(each.bytes for each in inputs) + out * left.itemsize, 2 * out * left.shape[-1], left.dtype)


def _attention(causal_at: int, backward: bool = False) -> _Counter:
    def count(inputs: list[_Input], constants: list[str]) -> Count:
        q, k, v = inputs[backward:][:3]
        queries, keys = q.shape[-2], k.shape[-2]
        pairs = min(queries, keys) ** 2 / 2 if constants[causal_at] == "True" else queries * keys
        flops = 2 * math.prod(q.shape[:-2]) * pairs * (q.shape[-1] + v.shape[-1])
        return Count((2 * q.bytes + k.bytes + v.bytes) * (1 + backward), flops * (2.5 if backward else 1), q.dtype)

    return count


def _pointwise(itemsize: int | None = None) -> _Counter:
    """Without an `itemsize`, the result has that of the widest input, or of its floats if it has any."""

    def count(inputs: list[_Input], _: list[str]) -> Count:
        sizes = zip_longest(*(each.shape[::-1] for each in inputs), fillvalue=1)
        shaped = [each for each in inputs if each.shape] or inputs
        widest = max(each.itemsize for each in [each for each in shaped if "float" in each.dtype] or shaped)
        out = math.prod(max(size) if min(size) else 0 for size in sizes) * (itemsize or widest)
        return Count(sum(each.bytes for each in inputs) + out)

    return count


def _in_place(inputs: list[_Input], _: list[str]) -> Count:
    return Count(sum(each.bytes for each in inputs) + inputs[0].bytes)


def _each_once(inputs: list[_Input], _: list[str]) -> Count:
    """The result is one of the inputs, or is small."""
    return Count(sum(each.bytes for each in inputs))


def _named(names: str, kind: str, counter: _Counter | None = None, tensors: int | None = None) -> dict[str, _Operator]:
    return {f"aten::{name}": _Operator(kind, counter, tensors) for name in names.split()}


def _arithmetic(names: str, tensors: int) -> dict[str, _Operator]:
    in_place = " ".join(f"{name}_" for name in names.split())
    return _named(names, ELEMENTWISE, _pointwise(), tensors) | _named(in_place, ELEMENTWISE, _in_place)


_FLASH, _EFFICIENT, _CUDNN = (f"_scaled_dot_product_{name}_attention" for name in ("flash", "efficient", "cudnn"))

_OPERATORS = {
    **_named("mm bmm _scaled_mm", PRODUCT, _product, 2),
    **_named("addmm addmm_ baddbmm baddbmm_ _addmm_activation", PRODUCT, _product, 3),
    **_named("mv addmv addmv_ dot _int_mm _grouped_mm", PRODUCT),
    **_named(f"{_FLASH} {_FLASH}_for_cpu", ATTENTION, _attention(4)),
    **_named(f"{_FLASH}_for_cpu_backward", ATTENTION, _attention(7, backward=True)),
    **_named(f"{_FLASH}_backward", ATTENTION, _attention(11, backward=True)),
    **_named(f"{_EFFICIENT} {_CUDNN}", ATTENTION, _attention(6)),
    **_named(f"{_EFFICIENT}_backward", ATTENTION, _attention(11, backward=True)),
    **_named(f"{_CUDNN}_backward", ATTENTION, _attention(14, backward=True)),
    **_named("convolution convolution_backward", "convolutions"),
    **_arithmetic("abs bitwise_not cos erf exp floor log log1p neg reciprocal rsqrt sin sqrt", 1),
    **_arithmetic("elu gelu leaky_relu relu sigmoid silu softplus tanh threshold native_dropout", 1),
    **_arithmetic("add sub rsub mul div floor_divide remainder pow bitwise_and bitwise_or bitwise_xor", 2),
    **_arithmetic("maximum minimum clamp_max clamp_min", 2),
    **_arithmetic("elu_backward gelu_backward leaky_relu_backward sigmoid_backward silu_backward", 2),
    **_arithmetic("softplus_backward tanh_backward threshold_backward native_dropout_backward", 2),
    **_arithmetic("addcdiv addcmul clamp lerp masked_fill where", 3),
    **_named("eq ne gt ge lt le logical_and logical_or logical_not isnan", ELEMENTWISE, _pointwise(1), 2),
    **_named("fill_ zero_ bernoulli_ uniform_ normal_", ELEMENTWISE, _each_once),
    **_named("arange", ELEMENTWISE),
    **_named("copy_", COPY, _each_once),
    **_named("cat constant_pad_nd", COPY),
    **_named("sum mean amax amin max min argmax any all linalg_vector_norm var_mean", REDUCTION, _each_once),
    **_named("cumsum", REDUCTION, _pointwise(), 1),
    **_named("native_layer_norm native_batch_norm cudnn_batch_norm _fused_rms_norm", NORMALIZATION, _in_place),
    **_named("native_layer_norm_backward native_batch_norm_backward", NORMALIZATION, _in_place),
    **_named("cudnn_batch_norm_backward _fused_rms_norm_backward", NORMALIZATION, _in_place),
    **_named("_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data", "softmax", _in_place),
    **_named("embedding embedding_bag", LOOKUP),
    **_named("embedding_backward _embedding_bag_backward", "gradient"),
    **_named("index index_select gather index_put_ _index_put_impl_ index_add index_add_ index_copy_", INDEXING),
    **_named("scatter scatter_ scatter_add scatter_add_ repeat_interleave nonzero searchsorted", INDEXING),
    **_named("sort argsort topk _unique2 unique_dim unique_consecutive", SORTING),
}
PRODUCTS = frozenset(name for name, operator in _OPERATORS.items() if operator.kind in (PRODUCT, ATTENTION))


def kind_of(name: str) -> str | None:
    """None for one that only calls others, such as `aten::linear`, and for one that is not known."""
    return _OPERATORS[name].kind if name in _OPERATORS else None


def count_of(name: str, args: dict[str, Any]) -> Count | None:
    """`args` are those of the operator's event."""
    if not (operator := _OPERATORS.get(name)) or not operator.counter or "Input Dims" not in args:
        return None
    described = zip(args["Input Dims"], args["Input Strides"], args["Input type"], strict=True)
    tensors = [(shape, strides, *_DTYPES[dtype]) for shape, strides, dtype in described if dtype in _DTYPES]
    if any(len(shape) != len(strides) for shape, strides, *_ in tensors):  # A sparse or a nested one.
        return None
    inputs = [
        _Input(shape, dtype, size, size * math.prod(n if apart else min(n, 1) for n, apart in zip(shape, strides)))  # noqa: B905
        for shape, strides, dtype, size in tensors
    ]
    try:
        return operator.counter(inputs[: operator.tensors], args.get("Concrete Inputs", []))
    except (IndexError, ValueError):  # Another overload.
        return None
