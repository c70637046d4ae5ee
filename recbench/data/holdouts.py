"""Which of a log's events each sample shows to the model, and which it is asked to predict."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import pyarrow.compute as pc

from recbench.data.batch import ranges
from recbench.data.files import Histories
from recbench.data.module import Split


class Span(NamedTuple):
    """For each sample, a run of events in one file."""

    file: Split
    starts: np.ndarray
    counts: np.ndarray

    def take(self, samples: np.ndarray) -> Self:
        return self._replace(starts=self.starts[samples], counts=self.counts[samples])

    def events(self) -> np.ndarray:
        return ranges(self.starts, self.counts)


class Samples(NamedTuple):
    users: np.ndarray
    """As the targets' file numbers them."""
    history: list[Span]
    """The oldest first."""
    targets: Span

    def take(self, samples: np.ndarray) -> Self:
        return type(self)(
            self.users[samples], [span.take(samples) for span in self.history], self.targets.take(samples)
        )

    def latest(self, most: int) -> list[Span]:
        """The end of the history."""
        spans, room = [], np.full(len(self.users), most)
        for span in reversed(self.history):
            counts = np.minimum(span.counts, room)
            spans.append(Span(span.file, span.starts + span.counts - counts, counts))
            room = room - counts
        return spans[::-1]

    def cut_at(self, places: np.ndarray, size: int) -> Self:
        """The targets become a window of the history, at `places` from 0 to 1. The history ends before it.

        A window may hang over either end, so that each of a user's events is as likely as another to be in it.
        """
        ((file, starts, counts),) = self.history
        first = (places * (counts + size - 1)).astype(np.int64) - (size - 1)
        first, end = first.clip(min=0), np.minimum(first + size, counts)
        return type(self)(self.users, [Span(file, starts, first)], Span(file, starts + first, end - first))


def held_out_at_the_end(offsets: np.ndarray, users: np.ndarray, blocks: int, most_blocks: int, size: int) -> Samples:
    """A sample for each user, whose last `blocks` are held out. The first of those is its targets.

    A block has `size` events, or fewer for a user who would otherwise not have as many left to train on.
    """
    starts, counts = offsets[users], offsets[users + 1] - offsets[users]
    sizes = (counts // (most_blocks + 1)).clip(1, size)
    shown = counts - blocks * sizes
    return Samples(users, [Span("train", starts, shown)], Span("train", starts + shown, sizes * (blocks > 0)))


def held_out_in_a_file(file: Split, files: Mapping[Split, Histories], size: int) -> Samples:
    """All of the file's events are targets, `size` to a sample. The history is the user's in the files before it."""
    offsets, names = np.asarray(files[file].offsets), list(files)
    samples = -(-np.diff(offsets) // size)
    users = np.repeat(np.arange(len(samples)), samples)
    starts = offsets[users] + size * ranges(np.zeros_like(samples), samples)
    history = []
    for name in names[: names.index(file)]:
        same = pc.index_in(files[file].user_ids, files[name].user_ids).fill_null(-1).to_numpy()[users]
        bounds = files[name].offsets
        history.append(Span(name, bounds[same], np.where(same < 0, 0, bounds[same + 1] - bounds[same])))
    return Samples(users, history, Span(file, starts, np.minimum(offsets[users + 1] - starts, size)))


def by_sample(spans: list[Span], values: list[np.ndarray]) -> np.ndarray:
    """From the values of each span's events, to each sample's end to end."""
    if len(spans) == 1:
        return values[0]
    owners = np.concatenate([np.repeat(np.arange(len(span.counts)), span.counts) for span in spans])
    return np.concatenate(values)[owners.argsort(kind="stable")]
