"""Attention between two stripes of a batch. Ring attention adds n × n such blocks up.

Of n stripes, stripe r holds the batch's tokens r, r + n, r + 2n and so on. So every stripe has its share of each
sequence, early tokens and late, and all blocks take the same work under a causal mask.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from recbench.kernels.mask import JaggedMask, length_buckets


class Block(NamedTuple):
    mask: JaggedMask
    """The whole batch's. Its tokens are a multiple of `stripes`."""
    scale: float
    """Of HSTU's output. Softmax has none."""
    stripes: int
    query_stripe: int
    key_stripe: int

    def rows_before(self, tokens: Tensor, stripe: int) -> Tensor:
        """How many of the batch's first `tokens` are in a stripe."""
        return (tokens - stripe + self.stripes - 1) // self.stripes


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

    @abstractmethod
    def forward(self, block: Block, q: Tensor, k: Tensor, v: Tensor, totals: Sequence[Tensor]) -> None: ...

    @abstractmethod
    def backward(self, block: Block, queries: Sequence[Tensor], k: Tensor, v: Tensor, totals: Sequence[Tensor]) -> None:
        """`queries` is Q and dO, then any totals that it needs. `totals` is dQ, dK and dV."""


class PlainHSTUBlocks(BlockKernel):
    def forward(self, block: Block, q: Tensor, k: Tensor, v: Tensor, totals: Sequence[Tensor]) -> None:
        for bucket in buckets(block):
            weights = F.silu(bucket.scores(q, k)) * bucket.sees
            add_rows(totals[0], bucket.queries, weights @ bucket.of_keys(v), block.scale)

    def backward(self, block: Block, queries: Sequence[Tensor], k: Tensor, v: Tensor, totals: Sequence[Tensor]) -> None:
        q, d_out = queries
        for bucket in buckets(block):
            scores = bucket.scores(q, k)
            d_weights = bucket.of_queries(d_out) @ bucket.of_keys(v).mT * bucket.sees
            d_scores = torch.ops.aten.silu_backward(d_weights, scores)
            bucket.add_gradients(F.silu(scores) * bucket.sees, d_scores, (q, k, d_out), totals, block.scale)


class TritonHSTUBlocks(BlockKernel):
    def forward(self, block: Block, q: Tensor, k: Tensor, v: Tensor, totals: Sequence[Tensor]) -> None:
        from recbench.kernels.triton_attention import add_block_output

        add_block_output(block, q, k, v, totals[0])

    def backward(self, block: Block, queries: Sequence[Tensor], k: Tensor, v: Tensor, totals: Sequence[Tensor]) -> None:
        from recbench.kernels.triton_attention import add_block_gradients

        add_block_gradients(block, queries[0], k, v, queries[1], totals)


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
        add_rows(dq, self.queries, d_scores @ self.of_keys(k), alpha * scale)
        add_rows(dk, self.keys, d_scores.mT @ self.of_queries(q), alpha * scale)
        add_rows(dv, self.keys, weights.mT @ self.of_queries(d_out), scale)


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


def add_rows(total: Tensor, rows: Tensor, values: Tensor, scale: float) -> None:
    total.index_add_(0, rows.flatten(), values.transpose(1, 2).flatten(0, 1).to(total.dtype), alpha=scale)


def zero_total(x: Tensor) -> Tensor:
    return torch.zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)
