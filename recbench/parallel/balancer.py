"""Moves samples between ranks, so that all have the same work in each step.

It all happens between the hosts, on a thread and a gloo group of its own, before a pipeline sees the batch. So it never
waits for a device, and its collectives cannot get in the way of the training's.
"""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from recbench.data import Batch, SequenceBatch, SequenceSchema
from recbench.data.samples import Ragged, put_together, take_apart
from recbench.models import Model
from recbench.parallel.mesh import Mesh
from recbench.parallel.partition import assign_ranks, imbalance
from recbench.records import report, span

_BATCHES_AHEAD = 2

Figures = dict[str, float]


class Balancer:
    def __init__(self, mesh: Mesh, model: Model, schema: SequenceSchema, device: torch.device) -> None:
        self._group = mesh.new_group(np.arange(mesh.ranks)[None], on_host=True)
        self._group_size, self._model, self._schema = mesh.context * mesh.tensor, model, schema
        self._pin = device.type == "cuda"
        # Pinning on a new thread would otherwise open a context on the first GPU.
        self._thread = ThreadPoolExecutor(1, "balancer", partial(torch.cuda.set_device, device) if self._pin else None)
        self._untrained: deque[Figures] = deque()

    def balanced(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Every rank must take the same number of batches from it."""
        self._untrained.clear()
        pending: deque[Future[tuple[SequenceBatch, Figures]]] = deque()
        for batch in batches:
            assert isinstance(batch, SequenceBatch)
            pending.append(self._thread.submit(self._balance, batch))
            if len(pending) > _BATCHES_AHEAD:
                yield self._take(pending.popleft())
        while pending:
            yield self._take(pending.popleft())

    def report_trained(self) -> None:
        """A pipeline reads ahead, so a batch's figures are kept for the step that trains on it."""
        report(**self._untrained.popleft())

    def close(self) -> None:
        self._thread.shutdown()

    def _take(self, pending: Future[tuple[SequenceBatch, Figures]]) -> SequenceBatch:
        started = time.perf_counter()
        with span("data"):
            batch, figures = pending.result()
        report(balance_wait_ms=(time.perf_counter() - started) * 1000)
        self._untrained.append(figures)
        return batch

    def _balance(self, batch: SequenceBatch) -> tuple[SequenceBatch, Figures]:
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
