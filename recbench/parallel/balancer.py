"""Moves samples between ranks, the same number to each, so that all have the same work in each step.

It all happens between the hosts, on a thread and a gloo group of its own, before a pipeline sees the batch. So it never
waits for a device, and its collectives cannot get in the way of the training's.
"""

import heapq
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from recbench.data import Batch, SequenceBatch, SequenceSchema
from recbench.data.batch import Ragged, put_together, take_apart
from recbench.models import Model
from recbench.parallel.mesh import Mesh
from recbench.records import report, span

Metrics = dict[str, float]

_BATCHES_AHEAD = 2


class Balancer:
    def __init__(self, mesh: Mesh, model: Model, schema: SequenceSchema, device: torch.device) -> None:
        self._group = mesh.new_group(np.arange(mesh.ranks)[None], on_host=True)
        self._group_size, self._model, self._schema = mesh.context * mesh.tensor, model, schema
        self._pin = device.type == "cuda"
        # Pinning on a new thread would otherwise open a context on the first GPU.
        self._thread = ThreadPoolExecutor(1, "balancer", partial(torch.cuda.set_device, device) if self._pin else None)
        self._untrained: deque[Metrics] = deque()

    def balanced(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Every rank must take the same number of batches from it."""
        self._untrained.clear()
        pending: deque[Future[tuple[SequenceBatch, Metrics]]] = deque()
        for batch in batches:
            assert isinstance(batch, SequenceBatch)
            pending.append(self._thread.submit(self._balance, batch))
            if len(pending) > _BATCHES_AHEAD:
                yield self._take(pending.popleft())
        while pending:
            yield self._take(pending.popleft())

    def report_trained(self) -> None:
        """A pipeline reads ahead, so a batch's metrics are kept for the step that trains on it."""
        report(**self._untrained.popleft())

    def close(self) -> None:
        self._thread.shutdown()

    def _take(self, pending: Future[tuple[SequenceBatch, Metrics]]) -> SequenceBatch:
        started = time.perf_counter()
        with span("data"):
            batch, metrics = pending.result()
        report(balance_wait_ms=(time.perf_counter() - started) * 1000)
        self._untrained.append(metrics)
        return batch

    def _balance(self, batch: SequenceBatch) -> tuple[SequenceBatch, Metrics]:
        started, me, ranks = time.thread_time(), self._group.rank, self._group.size
        fields, work = take_apart(batch, self._schema), self._model.sample_work(batch)
        assert work is not None

        # Every rank learns each sample's cost and sizes, and comes to the same answer.
        by_rank = self._group.gather_arrays(np.column_stack([work.flops.astype(np.int64), fields.lengths.T]))
        costs, lengths = np.concatenate(by_rank)[:, 0], np.concatenate(by_rank)[:, 1:]
        sources = np.repeat(np.arange(ranks), [len(samples) for samples in by_rank])
        targets = assign_ranks(costs, ranks, self._group_size)

        sizes, leaving, coming = lengths.sum(axis=1), sources == me, targets == me
        sent = np.bincount(targets[leaving], sizes[leaving], ranks).astype(np.int64)
        received = np.bincount(sources[coming], sizes[coming], ranks).astype(np.int64)
        outgoing = fields.transposed(targets[leaving].argsort(kind="stable")).values
        incoming = self._group.all_to_all(torch.from_numpy(outgoing), sent.tolist(), received.tolist())
        batch = put_together(Ragged(lengths[coming], incoming.numpy()).transposed(), batch)

        return batch.pin_memory() if self._pin else batch, {
            "imbalance_before": imbalance(costs, sources, ranks, self._group_size),
            "imbalance_after": imbalance(costs, targets, ranks, self._group_size),
            "balance_cpu_ms": (time.thread_time() - started) * 1000,
        }


def assign_ranks(costs: np.ndarray, ranks: int, group_size: int) -> np.ndarray:
    """Neighbouring ranks that share their samples' work are balanced as one, and then among themselves."""
    chosen = partition(costs, ranks // group_size) * group_size
    if group_size > 1:
        for members in [np.flatnonzero(chosen == first) for first in range(0, ranks, group_size)]:
            chosen[members] += partition(costs[members], group_size)
    return chosen


def partition(costs: np.ndarray, bins: int) -> np.ndarray:
    """Each cost's bin, by Karmarkar and Karp's largest differencing. The bins' counts differ by at most one."""
    count = len(costs)
    # Padding is free, and sorts last: it is all in one partial partition, so no bin gets two.
    padded = np.concatenate([costs.astype(np.float64), np.zeros(-count % bins)])
    order = np.argsort(-padded, kind="stable")

    # A partial partition is each bin's total, heaviest first, and its members: [bins] and [bins, members].
    partials = [_entry(number, padded[group], group[:, None]) for number, group in enumerate(order.reshape(-1, bins))]
    heapq.heapify(partials)
    while len(partials) > 1:
        _, number, totals, members = heapq.heappop(partials)
        _, _, other_totals, other_members = heapq.heappop(partials)
        totals, members = totals + other_totals[::-1], np.hstack([members, other_members[::-1]])
        heaviest_first = np.argsort(-totals, kind="stable")
        heapq.heappush(partials, _entry(number, totals[heaviest_first], members[heaviest_first]))

    chosen = np.zeros(len(padded), np.int64)
    for *_, members in partials:
        chosen[members] = np.arange(bins)[:, None]
    return chosen[:count]


def _entry(number: int, totals: np.ndarray, members: np.ndarray) -> tuple[float, int, np.ndarray, np.ndarray]:
    """For a heap that gives the widest spread first. The number breaks ties alike on every rank."""
    return float(totals[-1] - totals[0]), number, totals, members


def imbalance(costs: np.ndarray, ranks_of: np.ndarray, ranks: int, group_size: int) -> float:
    """The heaviest group's load over the mean."""
    loads = np.bincount(ranks_of // group_size, costs, minlength=ranks // group_size)
    return float(loads.max() / loads.mean()) if loads.any() else 1.0
