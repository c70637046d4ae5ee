"""The order of an HSTU sequence's tokens, and the encoding of their places. Nothing here waits for the device."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recbench.data import SequenceBatch, SequenceSchema
from recbench.kernels import JaggedMask

_MAX_POSITIONS = 8192
_MAX_AGE_BUCKET = 2048


@dataclass(frozen=True)
class TokenLayout:
    """Each sequence is its contextual tokens, then item₁, action₁, item₂, action₂, and so on."""

    mask: JaggedMask
    sources: Tensor
    """[tokens]: each one's row among the batch's items, then its actions, then each contextual feature."""
    places: Tensor
    """[tokens]: each one's index within its sequence."""
    history_ends: Tensor
    """[tokens]: the index of its sequence's first target."""
    items: Tensor
    last_items: Tensor
    """[tokens]: the batch's index of its item, and of its sequence's last item."""
    outputs: Tensor
    """The tokens that predictions are made from."""


def lay_out_tokens(batch: SequenceBatch, schema: SequenceSchema, window: int | None, target_group: int) -> TokenLayout:
    context, per_item = len(schema.context), schema.tokens_per_item
    host_lengths = batch.host_item_counts * per_item + context
    total_items = int(batch.host_item_counts.sum())
    lengths = batch.item_counts * per_item + context
    targets = batch.candidate_counts * per_item
    offsets, item_offsets = F.pad(lengths.cumsum(0), (1, 0)), F.pad(batch.item_counts.cumsum(0), (1, 0))

    sequence, place = _enumerate_jagged(lengths, int(host_lengths.sum()))
    after_context = (place - context).clamp(min=0)
    item = item_offsets[sequence] + after_context // per_item
    context_source = per_item * total_items + place * len(lengths) + sequence
    source = torch.where(place < context, context_source, item + after_context % per_item * total_items)

    kept = batch.candidate_counts if schema.candidates else batch.item_counts
    total_kept = int(batch.host_candidate_counts.sum()) if schema.candidates else total_items
    kept_sequence, kept_place = _enumerate_jagged(kept, total_kept)
    host_targets = (batch.host_candidate_counts * per_item).tolist()
    return TokenLayout(
        mask=JaggedMask(offsets, targets, host_lengths.tolist(), context, window, target_group, host_targets),
        sources=source,
        places=place,
        history_ends=(lengths - targets)[sequence],
        items=item,
        last_items=item_offsets[sequence + 1] - 1,
        outputs=(offsets[1:] - kept * per_item)[kept_sequence] + kept_place * per_item,
    )


def _enumerate_jagged(lengths: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """For each of `total` elements, its sequence and its index within it."""
    sequence = torch.repeat_interleave(lengths, output_size=total)
    return sequence, torch.arange(total, device=lengths.device) - (lengths.cumsum(0) - lengths)[sequence]


class PositionEncoding(nn.Module):
    """All targets share one position, so that a candidate's score does not depend on its place in the list."""

    def __init__(self, width: int, max_tokens: int, timed: bool) -> None:
        super().__init__()
        self.positions = _learned_rows(min(max_tokens + 1, _MAX_POSITIONS), width)
        self.ages = _learned_rows(_MAX_AGE_BUCKET + 1, width) if timed else None

    def forward(self, x: Tensor, layout: TokenLayout, timestamps: Tensor | None) -> Tensor:
        x = x * x.shape[1] ** 0.5
        position = torch.minimum(layout.places, layout.history_ends)
        if self.ages is not None:
            assert timestamps is not None
            is_context = layout.places < layout.mask.context
            position = torch.where(is_context, layout.places, layout.history_ends - position + layout.mask.context)
            times = F.pad(timestamps, (0, 1))  # A sequence without items points just outside the batch's.
            age = (times[layout.last_items] - times[layout.items]).clamp(min=0).masked_fill(is_context, 0)
            x = x + self.ages.index_select(0, (age / 60).sqrt().long().clamp(max=_MAX_AGE_BUCKET)).to(x.dtype)
        return x + self.positions.index_select(0, position.clamp(max=len(self.positions) - 1)).to(x.dtype)


def _learned_rows(rows: int, width: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, width).uniform_(-(rows**-0.5), rows**-0.5))
