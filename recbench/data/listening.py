"""Synthetic data in the shape of MLPerf's DLRMv4: a log of listening, read in the order of its users."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import expit

from recbench.data.batch import SequenceBatch, keyed_ids, ranges
from recbench.data.module import Split
from recbench.data.schema import ITEM, Feature, SequenceSchema
from recbench.data.synthetic import SyntheticData
from recbench.data.workloads.distribution import LARGEST, Distribution
from recbench.errors import UsageError, require_at_least, suggest

USER, ARTIST, ALBUM, HOUR = "user", "artist", "album", "hour"
CROSS_GROUP = "cross"
"""The entry of model.tables that serves all crosses."""

_CROSSED = (USER, ITEM, ARTIST, ALBUM, HOUR)
_CROSSES = (
    (USER, ARTIST),
    (USER, ALBUM),
    (USER, ITEM),
    (USER, HOUR),
    (ITEM, HOUR),
    (ARTIST, HOUR),
    (USER, ARTIST, HOUR),
)
_ALBUM_POWER, _ARTIST_POWER = 1.05, 1.55
"""An album's number grows as this power of its items', and an artist's of its albums'. So popular ones have more."""
_ACTIONS = np.array([(1.0, -0.5), (0.5, -2.0), (-1.0, -0.5)])
"""For playing to the end, liking and skipping: the slope and the offset of its logit, by how much the event pleases."""
_MOOD, _APPEAL = 1.5, 1.0
"""The deviations of the two parts of that pleasure."""
_FIRST_SECOND, _MEAN_SECONDS_BETWEEN_EVENTS = 1_700_000_000, 1800


class SyntheticListening(SyntheticData):
    def __init__(
        self,
        lengths: Distribution,
        items: Distribution,
        albums: int,
        artists: int,
        users: int,
        samples_per_user: int = 16,
        crosses: Sequence[Sequence[str]] = _CROSSES,
        **kwargs: Any,
    ) -> None:
        """Each user gives several samples in a row, for consecutive events. So their histories overlap.

        A label is the candidate's first action bit. All bits depend on the artist's appeal, and on the user's mood,
        which is drawn anew for each batch and shows only in the history's actions.

        Args:
            lengths: The distribution of the number of events before a user's first sample. No history exceeds its max.
            items: The distribution of item ids.
            albums: How many there are. An item has one album.
            artists: How many there are. An album has one artist.
            users: How many there are.
            samples_per_user: The more, the fewer of a batch's ids are distinct.
            crosses: The contextual features that follow `user`. Each is a hash of some of user, and the candidate's
                item, artist, album and hour.
        """
        super().__init__(**kwargs)
        require_at_least(1, albums=albums, artists=artists, users=users, samples_per_user=samples_per_user)
        self.crosses = {"_x_".join(parts): parts for parts in crosses}
        for parts in crosses:
            if len(parts) < 2:
                raise UsageError(f"Each of data.crosses needs two parts or more, such as [user, hour], not {parts}.")
            for part in set(parts) - set(_CROSSED):
                raise UsageError(f"data.crosses cannot have {part!r}. {suggest(part, _CROSSED)}")
        self.lengths, self.items = lengths, items
        self.albums, self.artists, self.users = albums, artists, users
        self.samples_per_user = samples_per_user

    def describe(self) -> SequenceSchema:
        self.require_room()
        features = (
            Feature(USER, self.users),
            *(Feature(name, LARGEST, CROSS_GROUP) for name in self.crosses),
            Feature(ITEM, self.items.max + 1),
            Feature(ARTIST, self.artists, per_item=True),
            Feature(ALBUM, self.albums, per_item=True),
        )
        return SequenceSchema(
            features,
            max_items=self.lengths.max + 1,
            candidates=True,
            tasks=1,
            timestamps=True,
            causal_context=True,
            action_bits=len(_ACTIONS),
        )

    def batch(self, split: Split, epoch: int, index: int) -> SequenceBatch:
        rng = self.rng(split, epoch, index)
        user, turn = np.divmod(np.arange(self.batch_size), self.samples_per_user)
        before = self.lengths.sample(rng, user[-1] + 1)
        sizes = before + np.bincount(user)
        ids, seconds, actions = self._events(rng, sizes)

        # A sample is a window on its user's events, which ends with its candidate.
        candidates = (sizes.cumsum() - sizes + before)[user] + turn
        counts, ones = np.minimum(before[user] + turn, self.lengths.max) + 1, np.ones_like(turn)
        events = ranges(candidates + 1 - counts, counts)
        seen_actions = actions[events]
        seen_actions[counts.cumsum() - 1] = 0

        known = {name: each[candidates] for name, each in ids.items()}
        known |= {USER: rng.integers(self.users, size=len(sizes))[user], HOUR: seconds[candidates] // 3600 % 24}
        features = {USER: (ones, known[USER])}
        features |= {name: (ones, _hashed(*(known[part] for part in parts))) for name, parts in self.crosses.items()}
        features |= {name: (counts, each[events]) for name, each in ids.items()}
        rest = {"labels": actions[candidates] & 1, "timestamps": seconds[events], "action_bits": seen_actions}
        tensors = {name: torch.from_numpy(values) for name, values in rest.items()}
        return SequenceBatch.of(keyed_ids(features), counts, ones, **tensors)

    def _events(
        self, rng: np.random.Generator, sizes: np.ndarray
    ) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
        """The ids, times and action bits of that many events of each user, end to end."""
        items = self.items.sample(rng, sizes.sum(), compiled=True)
        albums = _owners(items, self.items.max + 1, self.albums, _ALBUM_POWER)
        artists = _owners(albums, self.albums, self.artists, _ARTIST_POWER)
        seconds = _FIRST_SECOND + rng.geometric(1 / _MEAN_SECONDS_BETWEEN_EVENTS, len(items)).cumsum()

        appeal = (_hashed(artists) / LARGEST - 0.5) * 12**0.5
        pleasure = _MOOD * rng.standard_normal(len(sizes)).repeat(sizes) + _APPEAL * appeal
        bits = rng.random((len(items), len(_ACTIONS))) < expit(pleasure[:, None] * _ACTIONS[:, 0] + _ACTIONS[:, 1])
        actions = np.packbits(bits, axis=1, bitorder="little")[:, 0]
        return {ITEM: items, ARTIST: artists, ALBUM: albums}, seconds, actions


def _owners(ids: np.ndarray, id_count: int, owner_count: int, power: float) -> np.ndarray:
    return np.minimum((owner_count * (ids / id_count) ** power).astype(np.int64), owner_count - 1)


def _hashed(*columns: np.ndarray) -> np.ndarray:
    """Of each row, from 0 to below LARGEST."""
    hashed = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashed = (hashed + column.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        hashed = (hashed ^ hashed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return (hashed >> np.uint64(2)).astype(np.int64)
