"""Which tokens of a jagged batch may attend to which."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class JaggedMask:
    """Sequences laid end to end, each made of contextual, history and target tokens, in that order."""

    offsets: Tensor
    """[sequences + 1], on the device: where each sequence starts."""
    targets: Tensor
    """[sequences], on the device: how many of its last tokens are targets."""
    lengths: list[int]
    """The sequences' lengths again, on the host, so that no kernel has to wait for the device."""
    context: int = 0
    """Contextual tokens share one position, and see everything but the targets."""
    window: int | None = None
    """How many positions back a token sees."""
    target_group: int = 1
    """Targets see each other only within consecutive groups of this size."""

    def dense(self, sequences: Tensor, size: int) -> Tensor:
        """[len(sequences), size, size]: whether query i sees key j. Padding sees nothing and is not seen."""
        length = self.offsets.diff()[sequences, None, None]
        history_end = length - self.targets[sequences, None, None]
        token = torch.arange(size, device=length.device)
        position = (token - self.context + 1).clamp(min=0)
        i, j = token[:, None], token[None, :]
        distance = position[:, None] - position[None, :]

        sees = (i == j) | (distance > 0)
        if self.window is not None:
            sees &= distance <= self.window
        same_group = (i - history_end) // self.target_group == (j - history_end) // self.target_group
        sees = sees & ((j < history_end) | same_group)
        sees |= (i < self.context) & (j < history_end)
        return sees & (i < length) & (j < length)
