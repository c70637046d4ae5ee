"""Which tokens of a jagged batch may attend to which."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

BEYOND_ANY_LENGTH = 2**30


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
    host_targets: list[int] | None = None
    """`targets` again, on the host. Only a mask that is to be joined with other ranks' needs it."""
    seconds: Tensor | None = None
    """[tokens]: each one's time. Only an attention with a bias for it needs it."""
    schedules: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    """What kernels have worked out from it, for the other layers to use again."""

    @property
    def rules(self) -> tuple[int, int | None, int]:
        """The context, window and group, within what a kernel's 32-bit sums can take."""
        window = None if self.window is None or self.window >= BEYOND_ANY_LENGTH else self.window
        return self.context, window, min(self.target_group, BEYOND_ANY_LENGTH)

    def dense(self, sequences: Tensor, size: int) -> Tensor:
        """[len(sequences), size, size]: whether query i sees key j. Padding sees nothing and is not seen."""
        token = torch.arange(size, device=self.offsets.device)
        return self.sees(sequences, token[:, None], token[None, :])

    def sees(self, sequences: Tensor, i: Tensor, j: Tensor) -> Tensor:
        """The same for any places within the sequences, which broadcast to [len(sequences), queries, keys]."""
        length = self.offsets.diff()[sequences, None, None]
        history_end = length - self.targets[sequences, None, None]
        distance = (i - self.context + 1).clamp(min=0) - (j - self.context + 1).clamp(min=0)

        sees = (i == j) | (distance > 0)
        if self.window is not None:
            sees &= distance <= self.window
        same_group = (i - history_end) // self.target_group == (j - history_end) // self.target_group
        sees = sees & ((j < history_end) | same_group)
        sees |= (i < self.context) & (j < history_end)
        return sees & (i < length) & (j < length)


def length_buckets(lengths: list[int], spread: float = 1.25) -> list[list[int]]:
    """Groups of the non-empty sequences' indices. Each starts with its longest, up to `spread` times its shortest."""
    buckets: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if buckets and lengths[buckets[-1][0]] <= spread * lengths[index]:
            buckets[-1].append(index)
        elif lengths[index]:
            buckets.append([index])
    return buckets
