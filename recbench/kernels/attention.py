"""HSTU attention: out_i = scale · Σ_j mask_ij · SiLU(q_i·k_j / √head_dim) · v_j, with no softmax."""

from abc import ABC, abstractmethod
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from recbench.errors import UsageError, require_at_least
from recbench.kernels.blocks import BlockKernel, PlainHSTUBlocks, TritonHSTUBlocks
from recbench.kernels.devices import is_hopper
from recbench.kernels.jagged import jagged_attention
from recbench.kernels.mask import JaggedMask, length_buckets


class Attention(ABC):
    """An implementation of the attention. Subclass it, and name it in `model.attention`, to try your own."""

    @abstractmethod
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, scale: float) -> Tensor:
        """q, k, v and the result are [tokens, heads, head_dim]."""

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

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, scale: float) -> Tensor:
        indices = torch.arange(len(mask.lengths), device=q.device).split(1)
        sequences = zip(indices, *(x.split(mask.lengths) for x in (q, k, v)), strict=True)
        outputs = [
            _dense_attention(q[None], k[None], v[None], mask.dense(index, len(q)), scale)[0]
            for index, q, k, v in sequences
        ]
        return torch.cat(outputs)


class BucketedAttention(Attention):
    """Plain PyTorch that batches sequences of like length, padding none by more than a quarter."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, scale: float) -> Tensor:
        if not len(q):
            return q + k + v
        buckets = [
            (torch.tensor(members, device=q.device), mask.lengths[members[0]])
            for members in length_buckets(mask.lengths)
        ]
        tokens, is_real = [], []
        for sequences, size in buckets:
            token = mask.offsets[sequences, None] + torch.arange(size, device=q.device)
            tokens.append(token.flatten())
            is_real.append((token < mask.offsets[sequences + 1, None]).flatten())

        # One gather for all buckets: one each would cost a full-size gradient each.
        source, real = torch.cat(tokens), torch.cat(is_real).nonzero()[:, 0]
        sizes = [len(token) for token in tokens]
        padded = [x.index_select(0, source.clamp(max=len(q) - 1)).split(sizes) for x in (q, k, v)]
        outputs = []
        for (sequences, size), *inputs in zip(buckets, *padded, strict=True):
            q_b, k_b, v_b = (x.unflatten(0, (-1, size)) for x in inputs)
            outputs.append(_dense_attention(q_b, k_b, v_b, mask.dense(sequences, size), scale).flatten(0, 1))
        return torch.cat(outputs).index_select(0, real[source[real].argsort()])

    def blocks(self) -> BlockKernel:
        return PlainHSTUBlocks()


class ChunkedAttention(Attention):
    def __init__(self, chunk: int = 2048) -> None:
        """Plain PyTorch that fits at any length: it takes some queries at a time, and recomputes their scores.

        Args:
            chunk: The most queries of a sequence whose scores are in memory at once.
        """
        require_at_least(1, chunk=chunk)
        self.chunk = chunk

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, scale: float) -> Tensor:
        if not len(q):
            return q + k + v
        indices = torch.arange(len(mask.lengths), device=q.device).split(1)
        outputs = []
        for index, queries, keys, values in zip(indices, *(x.split(mask.lengths) for x in (q, k, v)), strict=True):
            for number, chunk in enumerate(queries.split(self.chunk) if len(queries) else ()):
                first = number * self.chunk
                seen = len(keys) if first < mask.context else first + len(chunk)
                inputs = (chunk, keys[:seen], values[:seen], mask, index, first, scale)
                outputs.append(checkpoint(_chunk_attention, *inputs, use_reentrant=False, preserve_rng_state=False))
        return torch.cat(outputs)

    def blocks(self) -> BlockKernel:
        return PlainHSTUBlocks()


class TritonAttention(Attention):
    MAX_HEAD_DIM = 256
    _FIX = "Set model.attention to BucketedAttention"

    def __init__(self, portable: bool = False) -> None:
        """The fused jagged kernels: for 16-bit floats on Hopper its own, and otherwise the portable one.

        Args:
            portable: Use the portable kernel on Hopper too. It is slower, but needs no workspace.
        """
        self.portable = portable

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, scale: float) -> Tensor:
        if q.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise UsageError(f"TritonAttention takes bfloat16, float16 or float32, not {q.dtype}. {self._FIX}.")
        self.check_head_dim(q.shape[-1])
        module = "hopper.launch" if self._uses_hopper(q.device, q.dtype) else "triton_attention"
        return jagged_attention(import_module(f"recbench.kernels.{module}"), q, k, v, mask, scale)

    def blocks(self) -> BlockKernel:
        return TritonHSTUBlocks()

    def describe(self, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        path = "hopper" if self._uses_hopper(device, dtype) else "portable"
        return super().describe(device, dtype) | {"attention_path": path}

    def check(self, device: torch.device, head_dim: int) -> None:
        fix = self._FIX
        if device.type != "cuda":
            raise UsageError(f"TritonAttention needs a CUDA device, and this run is on {device.type}. {fix}.")
        if find_spec("triton") is None:
            raise UsageError(f"TritonAttention needs Triton, which is not installed. {fix}, or install it.")
        if torch.cuda.get_device_capability(device) < (8, 0):
            raise UsageError(f"TritonAttention needs an Ampere GPU or newer. {fix}.")
        self.check_head_dim(head_dim)

    def check_head_dim(self, head_dim: int) -> None:
        if head_dim > self.MAX_HEAD_DIM:
            raise UsageError(f"TritonAttention takes head_dim up to {self.MAX_HEAD_DIM}, not {head_dim}. {self._FIX}.")

    def _uses_hopper(self, device: torch.device, dtype: torch.dtype) -> bool:
        return not self.portable and dtype.itemsize == 2 and is_hopper(device)


def default_attention(device: torch.device) -> Attention:
    return TritonAttention() if device.type == "cuda" else BucketedAttention()


def _chunk_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, sequence: Tensor, first: int, scale: float
) -> Tensor:
    i, j = torch.arange(first, first + len(q), device=q.device), torch.arange(len(k), device=q.device)
    return _dense_attention(q[None], k[None], v[None], mask.sees(sequence, i[:, None], j[None, :]), scale)[0]


def _dense_attention(q: Tensor, k: Tensor, v: Tensor, sees: Tensor, scale: float) -> Tensor:
    scores = torch.einsum("bihd,bjhd->bhij", q * q.shape[-1] ** -0.5, k)
    return torch.einsum("bhij,bjhd->bihd", F.silu(scores) * sees[:, None], v) * scale
