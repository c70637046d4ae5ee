"""The imbalance that the balancer leaves on the reference Zipf workload, and how long it takes to solve."""

import argparse
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from recbench.data import Distribution
from recbench.micro.timer import Timer
from recbench.models.hstu import HSTUConfig, hstu_flops
from recbench.parallel.balancer import imbalance, partition

_MODEL = HSTUConfig(layers=8, width=1024, heads=4, head_dim=256)
_ITEMS = Distribution(min=1, max=4096, exponent=1.2, tail="clamp")
_CONTEXT = 3


class Trial(NamedTuple):
    before: float
    after: float
    solve_ms: float


def trials(ranks: int, batch_size: int, steps: int) -> list[Trial]:
    rng, sources, found = np.random.default_rng(0), np.arange(ranks).repeat(batch_size), []
    for _ in range(steps):
        costs = hstu_flops(_MODEL, _CONTEXT, 2 * _ITEMS.sample(rng, len(sources)), np.zeros(len(sources)))
        timer = Timer()
        targets = partition(costs, ranks)
        elapsed = timer.elapsed_ms()
        found.append(Trial(imbalance(costs, sources, ranks, 1), imbalance(costs, targets, ranks, 1), elapsed))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 16, 128])
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()
    if min(*args.ranks, args.batch_size, args.steps) < 1:
        parser.error("Every number must be at least 1.")
    for ranks in args.ranks:
        before, after, times = zip(*trials(ranks, args.batch_size, args.steps), strict=True)
        print(
            f"{ranks:4} ranks: the heaviest has {fmean(before):.3f}× the mean load before, and {fmean(after):.3f}× "
            f"after. Solving takes {median(times):.2f} ms (at most {max(times):.2f})."
        )


if __name__ == "__main__":
    main()
