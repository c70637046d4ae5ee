"""The first layer's input in one pass: Dropout(Σ scale · rows[indices]).

The backward pass sorts all tables' lookups at once, by a key that numbers the tables' rows one after another. Each
row's lookups then form a segment, which is summed in a fixed order. See `embed_kernels.py`.
"""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from recbench.counts import Count, counted
from recbench.kernels.devices import require_triton_dtype
from recbench.kernels.layer.launch import dropped_draws
from recbench.kernels.layer.ops import Term

_LINE = "input embedding"
_ALIGNMENT = 16
"""Triton compiles anew when a number or an address within a tuple stops being a multiple of this."""
_WIDEST_TILE = 1024
_CHUNK = 128
"""The most lookups that one program sums."""
_AHEAD = 4
"""Tiles whose loads are in flight together."""


def embed(terms: Sequence[Term], dropout: float, dtype: torch.dtype) -> Tensor:
    """`LayerOps.embed`, fused. No index may lie beyond its table."""
    for each in (dtype, *(term.rows.dtype for term in terms)):
        require_triton_dtype(each, "FusedOps", "Set model.ops to PlainOps")
    indices, scales = tuple(_dense(term.indices) for term in terms), tuple(float(term.scale) for term in terms)
    trained = [number for number, term in enumerate(terms) if term.rows.requires_grad and torch.is_grad_enabled()]
    return _Embed.apply(indices, scales, trained, dropped_draws(dropout), dtype, *(term.rows for term in terms))


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        indices: tuple[Tensor, ...],
        scales: tuple[float, ...],
        trained: list[int],
        dropped: int,
        dtype: torch.dtype,
        *tables: Tensor,
    ) -> Tensor:
        tokens, width, device = len(indices[0]), tables[0].shape[1], tables[0].device
        # Drawn on the device: no copy or sync, and a checkpoint draws the same again.
        seed = torch.randint(2**63 - 1, (1,), device=device) if dropped else None
        out = torch.empty(tokens, width, dtype=dtype, device=device)
        keys = torch.empty(len(trained), tokens, dtype=torch.int32, device=device)
        rooms = (-(-len(tables[number]) // _ALIGNMENT) * _ALIGNMENT for number in trained)
        firsts = tuple(accumulate(rooms, initial=0))
        ctx.save_for_backward(keys, seed)
        ctx.tables = {number: (len(tables[number]), tables[number].dtype, scales[number]) for number in trained}
        ctx.firsts, ctx.dropped = firsts, dropped
        if tokens:
            options = _options(out, dropped)
            grid = -(-tokens // (options["ROWS"] * options["AHEAD"])), -(-width // options["BLOCK"])
            with counted(_LINE, lambda: Count(sum(each.nbytes for each in (out, *tables, *indices)))):
                keyed = tuple(indices[number] for number in trained)
                inputs = tuple(map(_dense, tables)), indices, scales, keyed, firsts, seed
                _kernels().gather[grid](*inputs, out, keys, tokens, **options)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (keys, seed), firsts, (tokens, width) = ctx.saved_tensors, ctx.firsts, d_out.shape
        sizes, dtypes, scales = zip(*ctx.tables.values(), strict=True)
        gradients = tuple(
            d_out.new_empty(end - first, width, dtype=dtype)
            for first, end, dtype in zip(firsts, firsts[1:], dtypes, strict=False)
        )
        with counted(_LINE, lambda: Count(sum(each.nbytes for each in (d_out, keys, *gradients)))):
            order, starts = _segments(keys.flatten(), firsts[-1])
            sums = d_out.new_empty(-(-len(order) // _CHUNK), width, dtype=torch.float32)
            shared = _dense(d_out), seed, order, starts, sums, tokens
            options = _options(d_out, ctx.dropped) | {"CHUNK": _CHUNK}
            across = -(-width // options["BLOCK"])
            _kernels().sum_chunks[len(sums), across](*shared, keys, **options)
            _kernels().sum_rows[firsts[-1], across](*shared, gradients, firsts, scales, **options)
        found = {number: gradient[:size] for number, gradient, size in zip(ctx.tables, gradients, sizes, strict=True)}
        return *[None] * 5, *map(found.get, range(len(ctx.needs_input_grad) - 5))


def _segments(keys: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The lookups in the order of their rows, and where each row's start. Those with a key of −1 come before all."""
    lowest, dtype = 0, keys.dtype
    if rows < 2**16 - 2:  # A radix sort takes a pass for each byte.
        lowest, dtype = 1 - 2**15, torch.int16
        keys = torch.add(keys, lowest, out=torch.empty_like(keys, dtype=dtype))
    in_order, order = keys.sort(stable=True)
    every_key = torch.arange(lowest, lowest + rows + 1, dtype=dtype, device=keys.device)
    return order, torch.searchsorted(in_order, every_key, out_int32=True)


def _options(like: Tensor, dropped: int) -> dict[str, Any]:
    width = like.shape[1]
    block = min(max(8, 1 << (width - 1).bit_length()), _WIDEST_TILE)
    tile = max(block, 256) if like.is_cuda else 16 * block  # Triton's interpreter takes as long for any tile.
    shape = {"WIDTH": width, "BLOCK": block, "ROWS": tile // block, "AHEAD": _AHEAD}
    return shape | {"DROPPED": dropped, "num_warps": max(1, tile // 256)}


def _dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous() and x.data_ptr() % _ALIGNMENT == 0 else x.clone(memory_format=torch.contiguous_format)


@cache
def _kernels() -> ModuleType:
    """Triton is imported late, as a machine without a GPU need not have it."""
    from recbench.kernels.layer import embed_kernels

    return embed_kernels
