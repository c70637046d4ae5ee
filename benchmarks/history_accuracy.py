"""Simulates histories, and counts how often `recbench history` finds what was planted in them, and nothing else."""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from recbench.analysis.shifts import Shift, find_shifts

Noise = Callable[[np.random.Generator, int], np.ndarray]
"""Of the values' logarithms, in standard deviations."""

NEAR = 3


def lingering(correlation: float) -> Noise:
    def draw(rng: np.random.Generator, count: int) -> np.ndarray:
        return lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], rng.normal(size=count + 200))[200:]

    return draw


NOISES: dict[str, Noise] = {
    "normal": lambda rng, count: rng.normal(size=count),
    "heavy tails (t, 3 degrees)": lambda rng, count: rng.standard_t(3, count) / np.sqrt(3),
    "normal, and 5% of runs 30% slower": lambda rng, count: rng.normal(size=count) + 13 * (rng.random(count) < 0.05),
    "tripled for a quarter of the commits": lambda rng, count: rng.normal(
        0, np.where(4 * np.arange(count) // count == 1, 3, 1)
    ),
    "correlated by 0.6": lingering(0.6),
    "correlated by 0.9": lingering(0.9),
}


def recorded(path: Path) -> dict[str, Noise]:
    """From the mean step times of identical runs, whose file has the columns `run` and `wall_ms`."""
    means = np.log(pd.read_csv(path).groupby("run")["wall_ms"].mean().to_numpy())
    found = find_shifts(np.exp(means)).shifts
    kinds = ["step" if shift.move.is_step else "drift" for shift in found]
    print(f"The {len(means)} runs of {path.name}, as they were recorded, give: {', '.join(kinds) or 'nothing'}.\n")
    standard = (means - means.mean()) / means.std()
    correlation = np.corrcoef(standard[1:], standard[:-1])[0, 1]
    surprises = standard[1:] - correlation * standard[:-1]

    def draw(rng: np.random.Generator, count: int) -> np.ndarray:
        return lfilter([1], [1, -correlation], rng.choice(surprises - surprises.mean(), count + 200))[200:]

    return {f"resampled from {path.name} (correlated by {correlation:.1f})": draw}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commits", type=int, default=200)
    parser.add_argument("--noise", type=float, default=0.02)
    parser.add_argument("--shift", type=float, default=0.05)
    parser.add_argument("--drift", type=float, default=0.10, help="from the first commit to the last")
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--recording", type=Path, help="a CSV file of the steps of identical runs")
    args = parser.parse_args()
    commits, rows = np.arange(args.commits), {}

    for name, noise in (NOISES | (recorded(args.recording) if args.recording else {})).items():
        rng, trials = np.random.default_rng(args.seed), []

        def shifts_in(planted: np.ndarray, rng: np.random.Generator = rng, noise: Noise = noise) -> list[Shift]:
            return find_shifts(10 * planted * np.exp(args.noise * noise(rng, args.commits))).shifts

        for _ in range(args.trials):
            at = int(rng.integers(args.commits // 10, args.commits - args.commits // 10))
            stepped = shifts_in(1 + args.shift * (commits >= at))
            drifted = shifts_in((1 + args.drift) ** (commits / commits[-1]))
            trials.append(
                {
                    "flat: alarm": bool(shifts_in(np.ones(args.commits))),
                    "step: placed": [each.move.is_step and abs(each.move.end - at) <= NEAR for each in stepped] == [1],
                    "step: in range": any(
                        each.move.is_step and each.places[0] <= at <= each.places[1] for each in stepped
                    ),
                    "step: as drift": any(not each.move.is_step for each in stepped),
                    "drift: found": [each.move.is_step for each in drifted] == [False],
                    "drift: as step": any(each.move.is_step for each in drifted),
                }
            )
        rows[name] = pd.DataFrame(trials).mean()
    print(f"{args.trials:,} histories of {args.commits} commits in each cell, with {args.noise:.0%} noise.")
    print(f"A step of {args.shift:.0%} is placed if it alone is found, within {NEAR} commits. Drift: {args.drift:.0%}.")
    print(pd.DataFrame(rows).T.to_string(float_format="{:.1%}".format))


if __name__ == "__main__":
    main()
