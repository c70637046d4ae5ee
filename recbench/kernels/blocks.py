"""Attention between two stripes of a batch, as HSTU's or as softmax. Ring attention adds n × n such blocks up.

Of n stripes, stripe r holds the batch's tokens r, r + n, r + 2n and so on. So every stripe has its share of each
sequence, early tokens and late, and all blocks take the same work under a causal mask.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from recbench.kernels.devices import is_hopper
from recbench.kernels.jagged import Block, length_buckets


class BlockKernel(ABC):
    """Its inputs are [rows, heads, head_dim]. It adds its results to totals, which are at least float32."""

    needs_output: ClassVar[bool] = False
    """Whether the backward pass needs the finished totals of the forward pass."""

    def new_totals(self, q: Tensor) -> list[Tensor]:
        """The output comes first."""
        return [zero_total(q)]

    def merge(self, totals: Sequence[Tensor], others: Sequence[Tensor]) -> None:
        """Adds the totals of the same queries over other keys."""
        totals[0].add_(others[0])

    def describe(self, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        """What really runs, for the run's record."""
        return {"attention_blocks": type(self).__name__}

    @abstractmethod
    def forward(self, block: Block, q: Tensor, k: Tensor, v: Tensor, totals: Sequence[Tensor]) -> None: ...

    @abstractmethod
    def backward(self, block: Block, queries: Sequence[Tensor], k: Tensor, v: Tensor, totals: Sequence[Tensor]) -> None:
        """`queries` is Q and dO, then any totals that it needs. `totals` is dQ, dK and dV."""


def zero_total(x: Tensor) -> Tensor:
    return torch.zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)


class Bucket(NamedTuple):
    """A block's part of some sequences of like length, padded to one size."""

    queries: Tensor
    keys: Tensor
    """[sequences, size]: their rows. Padding repeats real rows, but neither sees nor is seen."""
    sees: Tensor
    """[sequences, 1, size, size]"""

    def of_queries(self, x: Tensor) -> Tensor:
        """[sequences, heads, size, ...]"""
        return x[self.queries].transpose(1, 2)

    def of_keys(self, x: Tensor) -> Tensor:
        return x[self.keys].transpose(1, 2)

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        return self.of_queries(q) * q.shape[-1] ** -0.5 @ self.of_keys(k).mT

    def add_gradients(
        self, weights: Tensor, d_scores: Tensor, inputs: Sequence[Tensor], totals: Sequence[Tensor], scale: float
    ) -> None:
        (q, k, d_out), (dq, dk, dv) = inputs, totals
        alpha = q.shape[-1] ** -0.5
        _add_rows(dq, self.queries, d_scores @ self.of_keys(k), alpha * scale)
        _add_rows(dk, self.keys, d_scores.mT @ self.of_queries(q), alpha * scale)
        _add_rows(dv, self.keys, weights.mT @ self.of_queries(d_out), scale)


def buckets(block: Block) -> Iterator[Bucket]:
    mask, stripes = block.mask, block.stripes
    last_row = sum(mask.lengths) // stripes - 1
    for members in length_buckets(mask.lengths):
        sequences = torch.tensor(members, device=mask.offsets.device)
        starts = mask.offsets[sequences, None]
        steps = torch.arange(-(-mask.lengths[members[0]] // stripes), device=starts.device)
        queries, keys = (block.rows_before(starts, stripe) + steps for stripe in (block.query_stripe, block.key_stripe))
        i, j = queries * stripes + block.query_stripe - starts, keys * stripes + block.key_stripe - starts
        sees = mask.sees(sequences, i[:, :, None], j[:, None, :])
        yield Bucket(queries.clamp(max=last_row), keys.clamp(max=last_row), sees[:, None])


def _add_rows(total: Tensor, rows: Tensor, values: Tensor, scale: float) -> None:
    total.index_add_(0, rows.flatten(), values.transpose(1, 2).flatten(0, 1).to(total.dtype), alpha=scale)


class PlainHSTUBlocks(BlockKernel):
    def forward(self, block: Block, q: Tensor, k: Tensor, v: Tensor, totals: Sequence[Tensor]) -> None:
        for bucket in buckets(block):
            weights = F.silu(bucket.scores(q, k)) * bucket.sees
            _add_rows(totals[0], bucket.queries, weights @ bucket.of_keys(v), block.scale)

    def backward(self, block: Block, queries: Sequence[Tensor], k: Tensor, v: Tensor, totals: Sequence[Tensor]) -> None:
        q, d_out = queries
        for bucket in buckets(block):
            scores = bucket.scores(q, k)
            d_weights = bucket.of_queries(d_out) @ bucket.of_keys(v).mT * bucket.sees
            d_scores = torch.ops.aten.silu_backward(d_weights, scores)
            bucket.add_gradients(F.silu(scores) * bucket.sees, d_scores, (q, k, d_out), totals, block.scale)


class TritonHSTUBlocks(BlockKernel):
    """For 16-bit floats on Hopper its own kernels, unless `portable` is set, and otherwise the portable one."""

    def __init__(self, portable: bool = False) -> None:
        self.portable = portable

    def forward(self, block: Block, q: Tensor, k: Tensor, v: Tensor, totals: Sequence[Tensor]) -> None:
        if len(q):
            self._kernels(q).add_block_output(block, q, k, v, totals[0])

    def backward(self, block: Block, queries: Sequence[Tensor], k: Tensor, v: Tensor, totals: Sequence[Tensor]) -> None:
        if len(k):
            self._kernels(k).add_block_gradients(block, queries[0], k, v, queries[1], totals)

    def describe(self, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        path = "hopper" if self.uses_hopper(device, dtype) else "portable"
        return super().describe(device, dtype) | {"attention_path": path}

    def uses_hopper(self, device: torch.device, dtype: torch.dtype) -> bool:
        return not self.portable and dtype.itemsize == 2 and is_hopper(device)

    def _kernels(self, like: Tensor) -> ModuleType:
        module = "hopper.launch" if self.uses_hopper(like.device, like.dtype) else "triton_attention"
        return import_module(f"recbench.kernels.{module}")


class SoftmaxBlocks(BlockKernel):
    """Each block leaves its queries' log-sum-exp, by which the blocks' outputs are weighted."""

    needs_output = True

    def new_totals(self, q: Tensor) -> list[Tensor]:
        out = zero_total(q)
        return [out, out.new_full(q.shape[:2], -math.inf)]

    def merge(self, totals: Sequence[Tensor], others: Sequence[Tensor]) -> None:
        (out, lse), (other_out, other_lse) = totals, others
        others_share = torch.sigmoid(other_lse - lse).nan_to_num_()  # NaN where neither has seen a key.
        out.lerp_(other_out.to(out.dtype), others_share[..., None])
        torch.logaddexp(lse, other_lse, out=lse)


class PlainSoftmaxBlocks(SoftmaxBlocks):
    def forward(self, block: Block, q: Tensor, k: Tensor, v: Tensor, totals: Sequence[Tensor]) -> None:
        out, lse = self.new_totals(q)
        for bucket in buckets(block):
            scores = bucket.scores(q, k).to(lse.dtype).masked_fill_(~bucket.sees, -math.inf)
            sums = scores.logsumexp(dim=-1, keepdim=True)
            weights = (scores - sums).exp_().nan_to_num_()
            _add_rows(out, bucket.queries, weights.to(v.dtype) @ bucket.of_keys(v), 1)
            rows = bucket.queries.flatten()[:, None].expand(-1, q.shape[1])
            lse.scatter_reduce_(0, rows, sums[..., 0].mT.flatten(0, 1), "amax")
        self.merge(totals, (out, lse))

    def backward(self, block: Block, queries: Sequence[Tensor], k: Tensor, v: Tensor, totals: Sequence[Tensor]) -> None:
        q, d_out, out, lse = queries
        mean_d_weight = (d_out.to(lse.dtype) * out).sum(dim=-1)
        for bucket in buckets(block):
            weights = (bucket.scores(q, k) - bucket.of_queries(lse)[..., None]).exp_().masked_fill_(~bucket.sees, 0)
            d_weights = bucket.of_queries(d_out) @ bucket.of_keys(v).mT
            d_scores = weights * (d_weights - bucket.of_queries(mean_d_weight)[..., None])
            bucket.add_gradients(weights.to(q.dtype), d_scores.to(q.dtype), (q, k, d_out), totals, 1)


class FlashSoftmaxBlocks(SoftmaxBlocks):
    """torch's FlashAttention, for 16-bit floats on a GPU. Its mask is plainly causal: it knows no targets."""

    def forward(self, block: Block, q: Tensor, k: Tensor, v: Tensor, totals: Sequence[Tensor]) -> None:
        out, lse, *_ = torch.ops.aten._flash_attention_forward(q, k, v, *_flash_settings(block), False)
        # It gives a query that sees no key a log-sum-exp of +∞.
        self.merge(totals, (out, lse.T.masked_fill(lse.T.isinf(), -math.inf)))

    def backward(self, block: Block, queries: Sequence[Tensor], k: Tensor, v: Tensor, totals: Sequence[Tensor]) -> None:
        q, d_out, out, lse = queries
        no_dropout_state = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)
        gradients = torch.ops.aten._flash_attention_backward(
            d_out, q, k, v, out, lse.T.contiguous(), *_flash_settings(block), *no_dropout_state
        )
        for total, gradient in zip(totals, gradients, strict=True):
            total.add_(gradient)


def _flash_settings(block: Block) -> tuple[Any, ...]:
    """Flash has each sequence's last query see all its keys. In a block, the last key may come after that query.

    Such a key is cut off, into a sequence of its own that has no queries.
    """
    mask = block.mask
    if mask.context or mask.window is not None:
        raise ValueError("FlashSoftmaxBlocks takes no contextual tokens and no window.")
    queries, keys = (block.rows_before(mask.offsets, stripe) for stripe in (block.query_stripe, block.key_stripe))
    seen_ends = torch.maximum(queries[1:] - int(block.key_stripe > block.query_stripe), keys[:-1])
    query_bounds, key_bounds = queries.int().repeat_interleave(2)[1:], keys.int().repeat_interleave(2)[1:]
    key_bounds[1::2] = seen_ends
    # Two at least: for single queries, Flash switches to a decoding kernel with another layout.
    longest = max(2, -(-max(mask.lengths) // block.stripes))
    return query_bounds.clone(), key_bounds.clone(), longest, longest, 0.0, True
