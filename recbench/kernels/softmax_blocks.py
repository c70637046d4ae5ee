"""Blocks of softmax attention. Each leaves its queries' log-sum-exp, by which the blocks' outputs are weighted."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recbench.kernels.blocks import Block, BlockKernel, add_rows, buckets, zero_total


class SoftmaxBlocks(BlockKernel):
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
            add_rows(out, bucket.queries, weights.to(v.dtype) @ bucket.of_keys(v), 1)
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
