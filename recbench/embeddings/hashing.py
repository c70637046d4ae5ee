"""Stateless hashes of ids, with the same bits on every device: where an id lives, and its first values."""

import hashlib

import torch
from torch import Tensor

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_LOW_24_BITS = 2**24 - 1


def mix(x: Tensor) -> Tensor:
    """SplitMix64's finaliser, on int64. Strided and clustered ids come out evenly spread."""
    x = (x ^ _shift_right(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shift_right(x, 27)) * (0x94D049BB133111EB - 2**64)
    return x ^ _shift_right(x, 31)


def owner_rank(ids: Tensor, ranks: int) -> Tensor:
    # Offset, so that one rank's ids are not bunched in some of its buckets.
    return mix(ids + _GOLDEN) % ranks


def initial_rows(seed: int, table: str, ids: Tensor, dim: int, init_range: float) -> Tensor:
    """[len(ids), dim], uniform within ±init_range: a pure function of its arguments."""
    salt = int.from_bytes(hashlib.blake2b(f"{seed}/{table}".encode(), digest_size=8).digest(), signed=True)
    columns = torch.arange(1, dim // 2 + 1, device=ids.device) * _GOLDEN
    bits = mix(mix(ids ^ salt)[:, None] + columns).view(torch.int32)
    return ((bits & _LOW_24_BITS) - 2**23).float() * (init_range / 2**23)


def _shift_right(x: Tensor, bits: int) -> Tensor:
    """A logical shift; torch's own keeps the sign."""
    return (x >> bits) & (2 ** (64 - bits) - 1)
