"""The inner loops of making a batch, which Numba compiles. NumPy would take several passes for each."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numba import int64, njit, uint64, void
from numba.core import cgutils
from numba.extending import intrinsic

TABLE_BITS = 10
"""Of a uniform's 53, these choose the row of a table of draws."""
_FRACTION_BITS = 53 - TABLE_BITS
_FRACTION_MASK, _FRACTION_UNIT = np.uint64(2**_FRACTION_BITS - 1), 2.0**-_FRACTION_BITS
_PCG_HIGH, _PCG_LOW = np.uint64(0x2360ED051FC65DA4), np.uint64(0x4385DF649FCCF645)
"""The multiplier of PCG64."""
_ROWS_AHEAD, _VALUES_A_LINE = 32, 16
"""Shuffled rows all miss the cache, so they are asked for this early."""


def _compiled(function: Callable[..., Any]) -> Any:
    compiled = njit(nogil=True)(function)
    with suppress(RuntimeError):  # There is no folder that it may cache in.
        compiled.enable_caching()
    return compiled


@intrinsic
def _high_product(_: Any, left: Any, right: Any) -> Any:
    """The upper half of the 128 bits."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = arguments[0].type
        wide = type(word)(128)
        product = builder.mul(*(builder.zext(each, wide) for each in arguments))
        return builder.trunc(builder.lshr(product, wide(64)), word)

    return uint64(uint64, uint64), generate


@intrinsic
def _prefetch(_: Any, array: Any, place: Any) -> Any:
    """Starts to bring an element of a flat array into the cache. It never faults."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        for_reading_data = [cgutils.int32_t(flag) for flag in (0, 3, 1)]
        kind = cgutils.ir.FunctionType(cgutils.ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        builder.call(
            builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind), [address, *for_reading_data]
        )

    return void(array, int64), generate


def look_up_draws(
    rng: np.random.Generator, table: np.ndarray, offset: int, out: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Takes what `rng.random` would, and writes `offset` plus each one's rank, where the table is sure of that.

    Returns the places that it left, and their uniforms. The generator must be a PCG64.
    """
    state: Any = rng.bit_generator.state
    words = np.array([word for name in ("state", "inc") for word in divmod(state["state"][name], 2**64)], np.uint64)
    left = _look_up_draws(words, table, offset, out)
    state["state"]["state"] = int(words[0]) << 64 | int(words[1])
    rng.bit_generator.state = state
    return left, out[left] * 2.0**-53


@_compiled
def _look_up_draws(words: np.ndarray, table: np.ndarray, offset: int, out: np.ndarray) -> np.ndarray:
    """It steps the generator itself, since a call to NumPy's takes as long as all the rest."""
    high, low, add_high, add_low = words
    left, count = np.empty(len(out), np.int64), uint64(0)
    for place in range(len(out)):
        high = high * _PCG_LOW + low * _PCG_HIGH + _high_product(low, _PCG_LOW) + add_high
        low = low * _PCG_LOW + add_low
        high += uint64(low < add_low)
        mixed, turn = high ^ low, high >> uint64(58)
        bits = (mixed >> turn | mixed << (-turn & uint64(63))) >> uint64(11)

        row, t = bits >> uint64(_FRACTION_BITS), int64(bits & _FRACTION_MASK) * _FRACTION_UNIT
        x = (table[row, 0] * t + table[row, 1]) * (t * t) + (table[row, 2] * t + table[row, 3])
        rank = np.floor(x)
        if table[row, 4] < x - rank < table[row, 5]:
            out[place] = int64(rank) + offset
        else:
            out[place], left[count] = bits, place
            count += uint64(1)
    words[0], words[1] = high, low
    return left[:count]


@_compiled
def gather_columns(table: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """`out` gets table[rows].T"""
    cells, width = table.reshape(-1), table.shape[1]
    for start in range(0, len(rows), _ROWS_AHEAD):
        for row in rows[start + _ROWS_AHEAD : start + 2 * _ROWS_AHEAD]:
            _prefetch(cells, row * width)
            _prefetch(cells, row * width + width - 1)
        block = rows[start : start + _ROWS_AHEAD]
        for column in range(width):
            target = out[column, start:]
            for place in range(len(block)):
                target[place] = cells[block[place] * width + column]


@_compiled
def find_bags(offsets: np.ndarray, rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Writes those rows' lengths, and returns where they start."""
    starts = np.empty(len(rows), np.int64)
    for place in range(len(rows)):
        _prefetch(offsets, rows[min(place + _ROWS_AHEAD, len(rows) - 1)])
        starts[place] = offsets[rows[place]]
        lengths[place] = offsets[rows[place] + 1] - starts[place]
    return starts


@_compiled
def gather_bags(values: np.ndarray, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray) -> None:
    """`out` gets the values of [start, start + length), end to end."""
    end = uint64(0)
    for place in range(len(starts)):
        ahead = min(place + _ROWS_AHEAD, len(starts) - 1)
        for step in range(0, lengths[ahead], _VALUES_A_LINE):
            _prefetch(values, starts[ahead] + step)
        _prefetch(values, starts[ahead] + lengths[ahead] - 1)
        if not 0 <= starts[place] <= starts[place] + lengths[place] <= len(values):
            raise IndexError("A bag lies outside its column.")
        start, length = uint64(starts[place]), uint64(lengths[place])
        for each in range(length):
            out[end + each] = values[start + each]
        end += length


@_compiled
def fold(ids: np.ndarray, count: int) -> None:
    """Each id modulo `count`, in place. Negative ones stay."""
    for place in range(len(ids)):
        if ids[place] >= count:
            ids[place] %= count
