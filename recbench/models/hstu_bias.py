"""The paper's attention, whose scores have a learned bias for the distance in position and in time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recbench.kernels import Attention, JaggedMask
from recbench.kernels.jagged import Padding, attend_padded

PAPER_DEVIATION = 0.02
_LAST_TIME_BUCKET = 128
_TIME_BUCKET_WIDTH = 0.301


class RelativeAttention(nn.Module, Attention):
    """out_i = scale · Σ_j mask_ij · SiLU(q_i·k_j + by_position[i − j] + by_time[bucket(t_{i+1} − t_j)]) · v_j"""

    def __init__(self, max_tokens: int, timed: bool) -> None:
        """Each layer has its own, which its heads share."""
        super().__init__()
        # A CPU pays for padding. A GPU pays for the launches of each bucket.
        self.paddings = {"cpu": Padding(multiple=1, spread=1.25), "cuda": Padding(multiple=64, spread=4)}
        self.by_position = nn.Parameter(PAPER_DEVIATION * torch.randn(max_tokens))
        self.by_time = nn.Parameter(PAPER_DEVIATION * torch.randn(_LAST_TIME_BUCKET + 1)) if timed else None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, scale: float) -> Tensor:
        def attend(q: Tensor, k: Tensor, v: Tensor, sequences: Tensor) -> Tensor:
            sees, distances, gaps = self._pairs(mask, sequences, q.shape[1])
            bias = _look_up(self.by_position, distances)
            if self.by_time is not None:
                bias = bias + _look_up(self.by_time, gaps)
            scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) + bias  # [sequences, heads, size, size]
            return ((F.silu(scores) * sees).to(v.dtype) @ v.transpose(1, 2)).transpose(1, 2) * scale

        if not len(q):  # DDP waits for a gradient of every weight.
            return q + k + v + sum(weights.sum() for weights in self.parameters())
        return attend_padded(attend, q, k, v, mask, self.paddings[q.device.type])

    def describe(self, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        bias = "position" if self.by_time is None else "position and time"
        return super().describe(device, dtype) | {"attention_bias": bias}

    def _pairs(self, mask: JaggedMask, sequences: Tensor, size: int) -> tuple[Tensor, ...]:
        """The mask and both biases' indices, to broadcast to [sequences, heads, size, size]. All layers share them."""
        if (key := (RelativeAttention, size)) not in mask.schedules:
            places = torch.arange(size + 1, device=sequences.device)
            distances = places[:-1, None] - places[:-1]
            # There is no context or target. Padding comes last, so no token sees it.
            sees = distances >= 0 if mask.window is None else (distances >= 0) & (distances <= min(mask.window, size))
            gaps = None
            if self.by_time is not None:
                assert mask.seconds is not None
                # The last time repeats: that of the item to predict is not known.
                tokens = torch.minimum(mask.offsets[sequences, None] + places, mask.offsets[sequences + 1, None] - 1)
                times = mask.seconds[tokens]
                gaps = time_buckets(times[:, 1:, None] - times[:, None, :-1])[:, None]
            mask.schedules[key] = sees, distances.clamp(0, len(self.by_position) - 1), gaps
        return mask.schedules[key]


def time_buckets(seconds: Tensor) -> Tensor:
    return (seconds.abs().clamp(min=1).log() / _TIME_BUCKET_WIDTH).long().clamp(max=_LAST_TIME_BUCKET)


def _look_up(weights: Tensor, indices: Tensor) -> Tensor:
    """`weights[indices]`, with its gradient summed within each row first: millions of pairs share a few weights."""
    return weights.expand(*indices.shape[:-1], -1).gather(-1, indices)
