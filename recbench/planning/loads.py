"""How much work each rank would get in each step."""

from collections import defaultdict
from copy import copy
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from recbench.data import Batch, RecData
from recbench.data.module import mean_lengths
from recbench.models import Model, Work
from recbench.parallel.balancer import assign_ranks, imbalance

_BATCHES_DRAWN, _SAMPLES_DRAWN = 256, 2**15
_BATCHES_DEDUPLICATED = 16
_MOST_STEPS = 1000
_MOST_SAMPLES = 2**22


class Loads(NamedTuple):
    """In tokens, or for a model whose samples are all alike in samples."""

    peaks: np.ndarray
    """Each rank's largest, as the mean of the group that shares it."""
    mean: float
    longest_sample: float
    imbalance_before: float
    imbalance_after: float
    heaviest_batch: Batch
    ids_per_sample: dict[str, float]
    method: str
    distinct_share: dict[str, float]
    """Of each feature's ids in a batch."""

    def peak_for(self, batch_size: int, planned_size: int) -> float:
        """The mean grows with the batch, and the excess over it with the batch's square root."""
        ratio = batch_size / planned_size
        return min(self.mean * ratio + (self.peaks.max() - self.mean) * ratio**0.5, batch_size * self.longest_sample)


def load_of(work: Work) -> int:
    return work.samples if work.tokens is None else work.tokens


def batch_count(data: RecData, ranks: int) -> int:
    return _as_rank(data, 0, ranks).batch_count("train")


def batch_of(data: RecData, rank: int, ranks: int, step: int) -> Batch:
    return _as_rank(data, rank, ranks).batch("train", *divmod(step, batch_count(data, ranks)))


def _as_rank(data: RecData, rank: int, ranks: int) -> RecData:
    seen: Any = copy(data)
    seen.trainer = SimpleNamespace(global_rank=rank, world_size=ranks)
    return seen


def estimate_loads(model: Model, data: RecData, ranks: int, group_size: int, steps: int, balance: bool) -> Loads:
    heaviest = batch_of(data, 0, ranks, 0)
    if model.sample_work(heaviest) is None:
        work = model.work(heaviest)
        load = load_of(work)
        peaks, lengths = np.full(ranks, load), mean_lengths(heaviest)
        return Loads(
            peaks,
            load,
            load / max(1, work.samples),
            1,
            1,
            heaviest,
            lengths,
            "the first batch",
            _distinct_share([heaviest]),
        )

    steps = min(steps, data.pool or steps, _MOST_STEPS, max(1, _MOST_SAMPLES // (ranks * data.batch_size)))
    drawn, first_batches, lengths_seen, most = [], list[Batch](), defaultdict(list), 0
    for number in range(min(steps * ranks, _BATCHES_DRAWN, max(1, _SAMPLES_DRAWN // data.batch_size))):
        batch = batch_of(data, number % ranks, ranks, number // ranks)
        drawn.append(samples := np.array(model.sample_work(batch)))  # [flops and tokens, samples]
        if number < _BATCHES_DEDUPLICATED:
            first_batches.append(batch)
        if samples[1].sum() > most:
            heaviest, most = batch, samples[1].sum()
        for name, length in mean_lengths(batch).items():
            lengths_seen[name].append(length)

    exact, pooled, rng = len(drawn) == steps * ranks, np.hstack(drawn), np.random.default_rng(0)
    peaks, imbalances = np.zeros(ranks // group_size), []
    for step in range(steps):
        if exact:
            batches = drawn[step * ranks :][:ranks]
        else:
            batches = np.hsplit(rng.choice(pooled, ranks * data.batch_size, axis=1), ranks)
        flops, tokens = np.hstack(batches)
        sources = np.repeat(np.arange(ranks), [each.shape[1] for each in batches])
        targets = assign_ranks(flops, ranks, group_size)
        imbalances.append([imbalance(flops, holders, ranks, group_size) for holders in (sources, targets)])
        groups = (targets if balance else sources) // group_size
        peaks = np.maximum(peaks, np.bincount(groups, tokens, len(peaks)) / group_size)

    # Resampled, any rank may be the unlucky one.
    peaks = np.repeat(peaks, group_size) if exact else np.full(ranks, peaks.max())
    method = f"the batches of {steps} steps" if exact else f"{steps} steps, resampled from {len(drawn)} batches"
    before, after = np.mean(imbalances, axis=0).tolist()
    lengths = {name: fmean(seen) for name, seen in lengths_seen.items()}
    mean, longest = pooled[1].sum() / len(drawn), pooled[1].max()
    return Loads(peaks, mean, longest, before, after, heaviest, lengths, method, _distinct_share(first_batches))


def _distinct_share(batches: list[Batch]) -> dict[str, float]:
    counts = defaultdict(list)
    for batch in batches:
        for name, ids in batch.ids.to_dict().items() if batch.ids is not None else ():
            counts[name].append((len(ids.values().unique()), len(ids.values())))
    totals = {name: np.sum(pairs, axis=0) for name, pairs in counts.items()}
    return {name: float(distinct / max(every, 1)) for name, (distinct, every) in totals.items()}
