"""Times the remapping of ids to rows on the CPU, beside TorchRec's MCH module in the same process.

Both deduplicate, find, insert and evict by recency, on the same batches, and start full. No row is read.
"""

import argparse
import logging
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np
import torch
from torch import Tensor
from torchrec import JaggedTensor
from torchrec.modules.mc_modules import LRU_EvictionPolicy, MCHManagedCollisionModule

from recbench.data import Distribution
from recbench.embeddings import Recency
from recbench.embeddings.id_map import IdMap
from recbench.kernels.tables import plain_kernels
from recbench.kernels.tables.arguments import TableOffsets
from recbench.micro.timer import CPU, alternate, time_ms

Remap = Callable[[Tensor], Tensor]

_WARMUP_BATCHES = 3


def ours(capacity: int) -> Remap:
    id_map = IdMap(["ids"], [capacity], Recency(), CPU, plain_kernels(), ["--capacity"])
    steps = iter(range(1, 2**31))

    def remap(ids: Tensor) -> Tensor:
        offsets = TableOffsets(torch.tensor([0, len(ids)]))
        distinct = plain_kernels().deduplicate(ids, offsets)
        rows = id_map.assign(distinct.ids, distinct.sightings, offsets, next(steps), in_flight=1).rows
        id_map.check()
        return rows.index_select(0, distinct.inverse)

    return remap


def mch(capacity: int) -> Remap:
    # Only with an interval of 1 does a new id get a row in its first batch, as it does in ours.
    module = MCHManagedCollisionModule(capacity, CPU, LRU_EvictionPolicy(), eviction_interval=1)

    def remap(ids: Tensor) -> Tensor:
        rows = module({"ids": JaggedTensor(ids, lengths=torch.tensor([len(ids)]))})["ids"].values()
        module.evict()
        return rows

    return remap


def timed(build: Callable[[int], Remap], capacity: int, batches: list[Tensor]) -> Callable[[], float]:
    """Fills a table. Each call of the result times it on the next batch."""
    remap, unseen = build(capacity), iter(batches)
    remap(torch.arange(capacity) + 2**41)
    return lambda: time_ms(partial(remap, next(unseen)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", type=int, default=104_857, help="in a batch")
    parser.add_argument("--capacity", type=int, default=1_000_000, help="and then ten times as much")
    parser.add_argument("--batches", type=int, default=20)
    args = parser.parse_args()
    if not 0 < args.ids <= args.capacity or args.batches < 1:
        parser.error("--ids must be from 1 to --capacity, and --batches at least 1.")
    logging.disable(logging.WARNING)
    rng, ids = np.random.default_rng(0), Distribution(max=2**40, exponent=1.05, tail="truncate")
    batches = [torch.from_numpy(ids.sample(rng, args.ids)) for _ in range(_WARMUP_BATCHES + args.batches)]

    capacities = small, large = args.capacity, 10 * args.capacity
    cases = {(build, capacity): timed(build, capacity, batches) for capacity in capacities for build in (ours, mch)}
    ms = {case: median(times) for case, times in alternate(cases, args.batches, _WARMUP_BATCHES).items()}

    print(f"{args.ids:,} ids a batch, {len(batches[0].unique()):,} distinct; medians of {args.batches} batches")
    print(f"{'capacity':>12}{'recbench, ms':>15}{'M ids/s':>10}{'MCH, ms':>12}{'M ids/s':>10}{'ratio':>9}")
    for capacity in capacities:
        fast, slow, rate = ms[ours, capacity], ms[mch, capacity], args.ids / 1000
        print(f"{capacity:12,}{fast:15.1f}{rate / fast:10.2f}{slow:12.1f}{rate / slow:10.2f}{slow / fast:9.1f}")
    print(f"{'growth':>12}{ms[ours, large] / ms[ours, small]:15.2f}{ms[mch, large] / ms[mch, small]:22.2f}")


if __name__ == "__main__":
    main()
