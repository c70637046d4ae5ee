"""Deduplication and the id map in NumPy: what runs on a CPU, and what the Triton kernels must match exactly."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from recbench.kernels.tables.hashing import bucket_of
from recbench.kernels.tables.ids import (
    LEAVING,
    SAMPLES,
    Assignment,
    Clock,
    Distinct,
    Lanes,
    MapState,
    Rescore,
    Status,
)


def deduplicate(ids: Tensor, lanes: Lanes) -> Distinct:
    distinct, sightings, inverse = np.zeros(len(ids), np.int64), np.zeros(len(ids), np.int32), []
    for start, size in zip(accumulate(lanes.sizes, initial=0), lanes.sizes, strict=False):
        codes, found = pd.factorize(ids.numpy()[start : start + size], size_hint=size)
        distinct[start : start + len(found)] = found
        sightings[start : start + len(found)] = np.bincount(codes)
        inverse.append(codes + start)
    lane_of = np.concatenate(inverse, dtype=np.int32)
    return Distinct(torch.from_numpy(distinct), torch.from_numpy(sightings), torch.from_numpy(lane_of))


def find(state: MapState, keys: Tensor, wanted: Tensor, lanes: Lanes) -> Tensor:
    """Each wanted key's row, or -1. Changes nothing."""
    rows = np.full(len(keys), -1, np.int32)
    for table, at in _wanted_lanes(wanted, lanes):
        rows[at] = _TableMap(state, table).find(keys.numpy()[at])
    return torch.from_numpy(rows)


def assign(state: MapState, keys: Tensor, wanted: Tensor, lanes: Lanes, clock: Clock, rescore: Rescore) -> Assignment:
    """Gives each wanted key a row. The keys of a table must be distinct."""
    rows, status = np.full(len(keys), -1, np.int32), np.zeros(len(keys), np.int8)
    evicted, previous = np.full(len(keys), -1, np.int64), np.full(len(keys), -np.inf)
    counts = np.zeros((len(lanes.sizes), 4), np.int32)
    scores = state.scores.numpy()
    for table, at in _wanted_lanes(wanted, lanes):
        part = _TableMap(state, table)
        rows[at], status[at] = own_rows, own_status = part.assign(keys.numpy()[at], clock)
        found, replaced = own_status <= Status.FOUND, own_status == Status.REPLACED
        previous[at[found]] = scores[own_rows[found]]
        evicted[at[replaced]] = part.keys[own_rows[replaced]]
        part.rekey(own_rows, own_status, keys.numpy()[at], clock.step)
        counts[table] = len(at), np.count_nonzero(own_status >= Status.RENEWED), replaced.sum(), part.cursor[0]

    scored = np.flatnonzero((status >= Status.FOUND) & (rows >= 0))
    scores[rows[scored]] = rescore(torch.from_numpy(previous)).numpy()[scored]
    return Assignment(*map(torch.from_numpy, (rows, status, evicted, counts)))


def _wanted_lanes(wanted: Tensor, lanes: Lanes) -> Iterator[tuple[int, np.ndarray]]:
    for table, (start, size) in enumerate(zip(accumulate(lanes.sizes, initial=0), lanes.sizes, strict=False)):
        yield table, start + np.flatnonzero(wanted.numpy()[start : start + size] != 0)


class _TableMap:
    """One table's part of the state. All keys walk their chains together."""

    def __init__(self, state: MapState, table: int) -> None:
        self.state, self.table, self.first_row = state, table, table * state.capacity
        self.keys, self.links, self.cursor = state.keys.numpy(), state.links.numpy(), state.cursors.numpy()[table]
        self.last_used, self.born = state.last_used.numpy(), state.born.numpy()

    def find(self, keys: np.ndarray) -> np.ndarray:
        rows = self.links[self._buckets(keys)]
        walking = np.flatnonzero(rows >= 0)
        while len(walking := walking[self.keys[rows[walking]] != keys[walking]]):
            rows[walking] = following = self.links[rows[walking]]
            walking = walking[following >= 0]
        return rows

    def assign(self, keys: np.ndarray, clock: Clock) -> tuple[np.ndarray, np.ndarray]:
        rows = self.find(keys)
        found, missing = np.flatnonzero(rows >= 0), np.flatnonzero(rows < 0)
        used = self.last_used[rows[found]]
        status = np.full(len(keys), Status.FOUND, np.int8)
        status[found[used == clock.step]] = Status.REPEATED
        status[found[used < clock.expired_before]] = Status.RENEWED
        self.last_used[rows[found]] = clock.step

        size, hand = self.cursor.tolist()
        added, evicting = np.split(missing, [self.state.capacity - size])
        rows[added], status[added] = self.first_row + size + np.arange(len(added)), Status.ADDED
        self.last_used[rows[added]] = clock.step
        if len(evicting):
            rows[evicting] = victims = self._victims(len(evicting), size, hand, clock)
            status[evicting] = np.where(victims < 0, Status.MISSING, Status.REPLACED)
            if (victims < 0).any():
                self.state.overflow[self.table] = len(keys)
        self.cursor[:] = size + len(added), (hand + len(evicting)) % max(size, 1)
        return rows, status

    def rekey(self, rows: np.ndarray, status: np.ndarray, keys: np.ndarray, step: int) -> None:
        self._unlink(rows[status == Status.REPLACED])
        self.born[rows[status >= Status.RENEWED]] = step
        new = status >= Status.ADDED
        rows = rows[new]
        self.keys[rows] = keys[new]
        buckets = self._buckets(keys[new])
        while len(rows):  # Of the rows that share a bucket, one gets to its front in each round.
            self.links[rows] = self.links[buckets]
            self.links[buckets] = rows
            behind = self.links[buckets] != rows
            rows, buckets = rows[behind], buckets[behind]

    def _victims(self, count: int, size: int, hand: int, clock: Clock) -> np.ndarray:
        """Each key takes the lowest score among its own samples, which are spread over the table and no one else's."""
        victims = np.full(count, -1)
        if not size:
            return victims
        last_used = self.last_used[self.first_row : self.first_row + size]
        scores = self.state.scores.numpy()[self.first_row : self.first_row + size]
        lowest = np.full(count, np.inf)
        for start in range(0, size, max(count, -(-size // SAMPLES))):
            sampled = np.arange(hand + start, hand + min(start + count, size))
            sampled[sampled >= size] -= size
            chosen, best, score = victims[: len(sampled)], lowest[: len(sampled)], scores[sampled]
            better = (last_used[sampled] < clock.protected_from) & ((score < best) | (chosen < 0))
            np.copyto(chosen, sampled, where=better)
            np.copyto(best, score, where=better)
        last_used[victims[victims >= 0]] = clock.step

        if len(unlucky := np.flatnonzero(victims < 0)):  # All their samples are in flight, so any other row will do.
            spare = (hand + np.flatnonzero(np.roll(last_used, -hand) < clock.protected_from)[: len(unlucky)]) % size
            victims[unlucky[: len(spare)]] = spare
            last_used[spare] = clock.step
        return np.where(victims < 0, -1, self.first_row + victims)

    def _unlink(self, rows: np.ndarray) -> None:
        self.born[rows] = LEAVING
        link = self._buckets(self.keys[rows])
        while len(link):
            row = self.links[link]
            link, row = link[row >= 0], row[row >= 0]
            leaving = self.born[row] == LEAVING
            self.links[link[leaving]] = self.links[row[leaving]]
            link = np.where(leaving, link, row)

    def _buckets(self, keys: np.ndarray) -> np.ndarray:
        return self.state.first_bucket(self.table) + bucket_of(torch.from_numpy(keys), self.state.buckets).numpy()
