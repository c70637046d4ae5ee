"""HSTU attention: out_i = scale · Σ_j mask_ij · SiLU(q_i·k_j / √head_dim) · v_j, with no softmax."""

from abc import ABC, abstractmethod
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from recbench.errors import UsageError, require_at_least
from recbench.kernels.blocks import BlockKernel, PlainHSTUBlocks, TritonHSTUBlocks
from recbench.kernels.devices import is_hopper, require_triton, require_triton_dtype
from recbench.kernels.jagged import (
    BEYOND_ANY_LENGTH,
    TIGHT_PADDING,
    JaggedMask,
    PaddedMask,
    Padding,
    attend_padded,
    enumerate_jagged,
    jagged_attention,
    joined,
)

_KEYS_IN_A_BLOCK = 64


def is_newer(cls: type, name: str, than: str) -> bool:
    """Whether the class has overridden the first attribute since the second, be it through a mixin."""
    first, second = (next(at for at, base in enumerate(cls.__mro__) if each in vars(base)) for each in (name, than))
    return first < second


class Attention(ABC):
    """An implementation of the attention. Subclass it, and name it in `model.attention`, to try your own."""

    compilable = True
    """Whether torch.compile can trace it. If not, the layers run as they are within a compiled model."""

    @abstractmethod
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, scale: float) -> Tensor:
        """q, k, v and the result are [tokens, heads, head_dim]."""

    def __init_subclass__(cls) -> None:
        if is_newer(cls, "__call__", than="of_rows"):  # An inherited short cut would bypass it.
            cls.of_rows = Attention.of_rows  # type: ignore[method-assign]

    def of_rows(self, q: Tensor, k: Tensor, v: Tensor, rows: Tensor, mask: JaggedMask, scale: float) -> Tensor:
        """The same for the queries of some tokens alone: q and the result have one for each of `rows`.

        They come in any order, and may repeat. This default is exact, but does the work for all tokens.
        """
        repeats = rows.new_zeros(len(k)).index_add(0, rows, torch.ones_like(rows))[rows]
        # The keys stand in for the other queries. With zeros, an attention that normalises them would divide by 0.
        spread = k.detach().index_fill(0, rows, 0).index_add(0, rows, q / repeats[:, None, None])
        return self(spread, k, v, mask, scale).index_select(0, rows)

    def check(self, device: torch.device, head_dim: int) -> None:  # noqa: B027
        """Raise UsageError if this implementation cannot run so. Called before training."""

    def describe(self, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        """What really runs, for the run's record."""
        return {"attention": type(self).__name__}

    def blocks(self) -> BlockKernel:
        """The same attention between two stripes of a batch, which context parallelism needs."""
        raise UsageError(
            f"{type(self).__name__} has no `blocks` method, which context parallelism needs. "
            "Set model.attention to TritonAttention or BucketedAttention."
        )


class ReferenceAttention(Attention):
    """The definition, one sequence at a time. The others are tested against it."""

    compilable = False

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, scale: float) -> Tensor:
        indices = torch.arange(len(mask.lengths), device=q.device).split(1)
        sequences = zip(indices, *(x.split(mask.lengths) for x in (q, k, v)), strict=True)
        outputs = [
            _dense_attention(q[None], k[None], v[None], mask.dense(index, len(q)), scale)[0]
            for index, q, k, v in sequences
        ]
        return torch.cat(outputs)

    def of_rows(self, q: Tensor, k: Tensor, v: Tensor, rows: Tensor, mask: JaggedMask, scale: float) -> Tensor:
        indices = torch.arange(len(mask.lengths), device=q.device).split(1)
        out = torch.zeros_like(q)
        for index, keys, values in zip(indices, k.split(mask.lengths), v.split(mask.lengths), strict=True):
            places = rows - mask.offsets[index]
            (own,) = torch.where((places >= 0) & (places < len(keys)))
            sees = mask.sees(index, places[own, None], torch.arange(len(keys), device=q.device)[None, :])
            found = _dense_attention(q[None, own], keys[None], values[None], sees, scale)[0]
            out = out.index_copy(0, own, found.to(out.dtype))
        return out


class BucketedAttention(Attention):
    """Plain PyTorch that batches sequences of like length, padding none by more than a quarter."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, scale: float) -> Tensor:
        def attend(q: Tensor, k: Tensor, v: Tensor, sequences: Tensor) -> Tensor:
            return _dense_attention(q, k, v, mask.dense(sequences, q.shape[1]), scale)

        return attend_padded(attend, q, k, v, mask, TIGHT_PADDING)

    def of_rows(self, q: Tensor, k: Tensor, v: Tensor, rows: Tensor, mask: JaggedMask, scale: float) -> Tensor:
        return _rows_attention(q, k, v, rows, mask, scale)

    def blocks(self) -> BlockKernel:
        return PlainHSTUBlocks()


class ChunkedAttention(Attention):
    # Few buckets, or the host bounds the step, and sizes that cuBLAS has fast kernels for.
    _PADDING = Padding(multiple=128, spread=2)

    def __init__(self, chunk: int = 2048) -> None:
        """Plain PyTorch that fits at any length: it takes some queries at a time, and recomputes their scores.

        Args:
            chunk: The most queries of a sequence whose scores are in memory at once.
        """
        require_at_least(1, chunk=chunk)
        self.chunk = chunk

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, scale: float) -> Tensor:
        def attend(q: Tensor, k: Tensor, v: Tensor, sequences: Tensor) -> Tensor:
            outputs = []
            for number, chunk in enumerate(q.split(self.chunk, dim=1)):
                first = number * self.chunk
                seen = k.shape[1] if first < mask.context else first + chunk.shape[1]
                inputs = (chunk, k[:, :seen], v[:, :seen], mask, sequences, first, scale)
                outputs.append(checkpoint(_chunk_attention, *inputs, use_reentrant=False, preserve_rng_state=False))
            return torch.cat(outputs, dim=1)

        return attend_padded(attend, q, k, v, mask, self._PADDING)

    def of_rows(self, q: Tensor, k: Tensor, v: Tensor, rows: Tensor, mask: JaggedMask, scale: float) -> Tensor:
        size = self.chunk * max(1, len(mask.targets))
        outputs = [
            checkpoint(_rows_attention, chunk, k, v, own, mask, scale, use_reentrant=False, preserve_rng_state=False)
            for chunk, own in zip(q.split(size), rows.split(size), strict=True)
        ]
        return joined(outputs)

    def blocks(self) -> BlockKernel:
        return PlainHSTUBlocks()


class TritonAttention(Attention):
    MAX_HEAD_DIM = 256
    compilable = False
    _FIX = "Set model.attention to BucketedAttention"

    def __init__(self, portable: bool = False) -> None:
        """The fused jagged kernels: for 16-bit floats on Hopper its own, and otherwise the portable one.

        Args:
            portable: Use the portable kernel on Hopper too. It is slower, but needs no workspace.
        """
        self.portable = portable

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, scale: float) -> Tensor:
        require_triton_dtype(q.dtype, "TritonAttention", self._FIX)
        self.check_head_dim(q.shape[-1])
        module = "hopper.launch" if self.uses_hopper(q.device, q.dtype) else "triton_attention"
        return jagged_attention(import_module(f"recbench.kernels.{module}"), q, k, v, mask, scale)

    def of_rows(self, q: Tensor, k: Tensor, v: Tensor, rows: Tensor, mask: JaggedMask, scale: float) -> Tensor:
        require_triton_dtype(q.dtype, "TritonAttention", self._FIX)
        self.check_head_dim(q.shape[-1])
        return import_module("recbench.kernels.triton_rows_attention").RowsAttention.apply(q, k, v, rows, mask, scale)

    def blocks(self) -> BlockKernel:
        return TritonHSTUBlocks(self.portable)

    def describe(self, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        path = "hopper" if self.uses_hopper(device, dtype) else "portable"
        return super().describe(device, dtype) | {"attention_path": path}

    def check(self, device: torch.device, head_dim: int) -> None:
        require_triton(device, "TritonAttention", self._FIX)
        self.check_head_dim(head_dim)

    def check_head_dim(self, head_dim: int) -> None:
        if head_dim > self.MAX_HEAD_DIM:
            raise UsageError(f"TritonAttention takes head_dim up to {self.MAX_HEAD_DIM}, not {head_dim}. {self._FIX}.")

    def uses_hopper(self, device: torch.device, dtype: torch.dtype) -> bool:
        return not self.portable and dtype.itemsize == 2 and is_hopper(device)


def default_attention(device: torch.device) -> Attention:
    return TritonAttention() if device.type == "cuda" else BucketedAttention()


def _chunk_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, sequences: Tensor, first: int, scale: float
) -> Tensor:
    i, j = torch.arange(first, first + q.shape[1], device=q.device), torch.arange(k.shape[1], device=q.device)
    return _dense_attention(q, k, v, mask.sees(sequences, i[:, None], j[None, :]), scale)


def _rows_attention(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, mask: JaggedMask, scale: float) -> Tensor:
    """A batch of pairs, each a tile of a sequence's queries and a block of its keys.

    Only the device knows whose the rows are, so there are pairs enough for the longest sequence to have them all. The
    tiles are so large that this at most doubles the keys that are gathered.
    """
    count, tokens, block = q.shape[0], k.shape[0], _KEYS_IN_A_BLOCK
    if not count:
        return q + k[:0] + v[:0]
    longest = mask.longest if isinstance(mask, PaddedMask) else max(mask.lengths)
    tile = count * longest // tokens + 2  # torch.compile would compile anew for a size of 1.
    most_pairs = tokens // block + mask.targets.shape[0] + count // tile * -(-longest // block)

    in_order, order = rows.sort(stable=True)
    bounds = torch.searchsorted(in_order, mask.offsets)
    blocks = ((mask.offsets.diff() + block - 1) // block).clamp(min=1)
    sequences, pair = enumerate_jagged((bounds.diff() + tile - 1) // tile * blocks, most_pairs)
    own = sequences[:, None]
    lanes = bounds[own] + pair[:, None] // blocks[own] * tile + torch.arange(tile, device=q.device)
    is_spare, lanes = lanes >= bounds[own + 1], lanes.clamp(max=count - 1)
    i = (in_order[lanes] - mask.offsets[own]).masked_fill(is_spare, BEYOND_ANY_LENGTH)
    j = pair[:, None] % blocks[own] * block + torch.arange(block, device=q.device)
    queries, keys = order[lanes].flatten(), torch.minimum(mask.offsets[own] + j, mask.offsets[own + 1] - 1).clamp(min=0)

    wide = q.to(torch.promote_types(q.dtype, torch.float32))  # A query's many blocks add up in this, in both passes.
    q_b = wide.index_select(0, queries).unflatten(0, lanes.shape).to(q.dtype)
    k_b, v_b = (x.index_select(0, keys.flatten()).unflatten(0, j.shape) for x in (k, v))
    parts = _dense_attention(q_b, k_b, v_b, mask.sees(sequences, i[:, :, None], j[:, None, :]), scale)
    return torch.zeros_like(wide).index_add(0, queries, parts.flatten(0, 1).to(wide.dtype)).to(parts.dtype)


def _dense_attention(q: Tensor, k: Tensor, v: Tensor, sees: Tensor, scale: float) -> Tensor:
    scores = torch.einsum("bihd,bjhd->bhij", q * q.shape[-1] ** -0.5, k)
    return torch.einsum("bhij,bjhd->bihd", F.silu(scores) * sees[:, None], v) * scale
