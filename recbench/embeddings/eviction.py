"""Which rows a full dynamic table gives up."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from recbench.errors import require_at_least


class Eviction(ABC):
    """Scores a row whenever a batch uses it. The lowest scores are evicted."""

    ttl: int | None = None
    """A row that this many steps in a row have not used is gone, even if the table has room."""

    @abstractmethod
    def score(self, previous: Tensor, sightings: Tensor, step: int) -> Tensor:
        """Each id's new score, as float64, element by element and without waiting for the device.

        Args:
            previous: Its score so far, or -inf if it is new. This may be overwritten.
            sightings: How often it is in this batch. Elements with 0 are padding.
            step: The batch's number, from 1.
        """

    def describe(self) -> str:
        """A checkpoint's scores load only under a policy that describes itself alike."""
        return type(self).__name__


class Recency(Eviction):
    """Evicts the least recently used."""

    def score(self, previous: Tensor, sightings: Tensor, step: int) -> Tensor:
        return previous.fill_(step)


class TimeToLive(Recency):
    def __init__(self, ttl: int) -> None:
        """Drops rows that go unused, and when full evicts the least recently used.

        Args:
            ttl: A row is kept for this many steps after the last one that used it.
        """
        require_at_least(1, ttl=ttl)
        self.ttl = ttl


class Frequency(Eviction):
    def __init__(self, half_life: float = 1000.0, ttl: int | None = None) -> None:
        """Evicts the least frequently used.

        Args:
            half_life: Steps after which a sighting counts half.
            ttl: Also drop a row this many steps after the last one that used it.
        """
        require_at_least(0.01, half_life=half_life)
        require_at_least(1, ttl=ttl)
        self.half_life = half_life
        self.ttl = ttl

    def score(self, previous: Tensor, sightings: Tensor, step: int) -> Tensor:
        # Later sightings weigh more, which ranks rows as decay would, and visits no idle row. In logs, to stay finite.
        return torch.logaddexp2(previous, sightings.double().log2_().add_(step / self.half_life))

    def describe(self) -> str:
        return f"{super().describe()} with a half-life of {self.half_life:g}"
