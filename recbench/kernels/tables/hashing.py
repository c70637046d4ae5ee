"""Stateless hashes of ids, with the same bits on every device: where an id lives, and its first values."""

import hashlib

import torch
from torch import Tensor

GOLDEN = 0x9E3779B97F4A7C15 - 2**64
MULTIPLIERS = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64
_LOW_24_BITS = 2**24 - 1


def mix(x: Tensor) -> Tensor:
    """SplitMix64's finaliser, on int64. Strided and clustered ids come out evenly spread."""
    x = (x ^ _shift_right(x, 30)) * MULTIPLIERS[0]
    x = (x ^ _shift_right(x, 27)) * MULTIPLIERS[1]
    return x ^ _shift_right(x, 31)


def bucket_of(keys: Tensor, buckets: int) -> Tensor:
    """Scales the hash's top 31 bits, which is cheaper than a remainder."""
    return _shift_right(mix(keys), 33) * buckets >> 31


def owner_rank(ids: Tensor, ranks: int) -> Tensor:
    # Offset, so that one rank's ids are not bunched in some of its buckets.
    return mix(ids + GOLDEN) % ranks


def table_salt(seed: int, table: str) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed}/{table}".encode(), digest_size=8).digest(), signed=True)


def initial_rows(salt: int | Tensor, ids: Tensor, columns: range, init_range: float | Tensor) -> Tensor:
    """[len(ids), len(columns)], uniform within ±init_range: a pure function of the salt, the id and the column."""
    pairs = torch.arange(columns.start // 2 + 1, columns.stop // 2 + 1, device=ids.device) * GOLDEN
    bits = mix(mix(ids ^ salt)[:, None] + pairs).view(torch.int32)
    return ((bits & _LOW_24_BITS) - 2**23).float() * (init_range / 2**23)


def _shift_right(x: Tensor, bits: int) -> Tensor:
    """A logical shift; torch's own keeps the sign."""
    return (x >> bits) & (2 ** (64 - bits) - 1)
