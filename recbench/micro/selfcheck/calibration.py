"""Measures how often `compare` is wrong: in simulation, and on a recording of identical runs.

The recording is a CSV file with a line for each step, and the columns `run` and `step_ms` or `wall_ms`.
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import pandas as pd

from recbench.analysis.comparison import Comparison, compare
from recbench.analysis.metrics import main_metric
from recbench.analysis.runsets import RunSet, unsettled_steps
from recbench.analysis.statistics import looks
from recbench.records import DEFAULT_MAX_REPEATS, DEFAULT_THRESHOLD, FIRST_REPEATS, StudyTag
from recbench.tracking.runs import Run
from recbench.tracking.summary import with_index_types

_WARMUP_STEPS = 5


class _NoArtifacts:
    def fetch(self, name: str) -> None:
        return None


def run_of(times: Sequence[float] | np.ndarray, number: int) -> Run:
    """A run that has only its step times."""
    run, steps = Run(str(number), "calibration", "run", _NoArtifacts()), np.arange(len(times))
    rows = pd.DataFrame({"rank": 0, "step": steps, "warmup": steps < _WARMUP_STEPS, "step_ms": np.asarray(times)})
    run.rows = with_index_types(rows)
    return run


def simulate(slowdown: float, noise: float, repeats: int, paired: bool, trials: int) -> Counter[str]:
    """The verdicts, where a run's mean varies by `noise`."""
    rng, verdicts = np.random.default_rng(0), Counter[str]()
    for _ in range(trials):
        means = rng.lognormal(0, noise, (2, repeats)) * [[1], [1 + slowdown]]
        runs = [
            Run(str(at), "calibration", "run", _NoArtifacts(), metrics={"step_ms.mean": mean})
            for at, mean in enumerate(means.flat)
        ]
        verdicts[_compare(runs[:repeats], runs[repeats:], paired).main.verdict] += 1
    return verdicts


def false_alarms(runs: list[Run], repeats: int, paired: bool, trials: int) -> tuple[float, float]:
    """The shares of random splits that are called slower or faster, and that fail the gate on any check.

    Pairs are neighbours in time, in random order, as `recbench run` makes them.
    """
    rng, called, gated = np.random.default_rng(0), 0, 0
    for _ in range(trials):
        if paired:
            start = rng.integers(len(runs) - 2 * repeats + 1)
            sides = rng.permuted(np.arange(start, start + 2 * repeats).reshape(-1, 2), axis=1).T
        else:
            sides = rng.choice(len(runs), (2, repeats), replace=False)
        comparison = _compare([runs[at] for at in sides[0]], [runs[at] for at in sides[1]], paired)
        called += comparison.main.verdict in ("slower", "faster")
        gated += bool(comparison.gate_failure)
    return called / trials, gated / trials


class Stopped(NamedTuple):
    """How studies that went on until they were decided have ended."""

    verdicts: dict[str, float]
    gated: float
    """The share that fail the gate, on any check."""
    repeats: float
    """The mean, on each side."""


def until_decided(
    runs: list[Run], slowdown: float, threshold: float, most: int, trials: int, naive: bool = False
) -> Stopped:
    """Replays `run --until-decided` on neighbours in time, from any point of the recording, which is taken as a ring.

    The `naive` way looks after every repeat, with the intervals of a single look.
    """
    rng, ends = np.random.default_rng(0), []
    stops = list(range(FIRST_REPEATS, most + 1)) if naive else looks(FIRST_REPEATS, most)
    tags: dict[str, str] = {} if naive else {StudyTag.LOOKS: ",".join(map(str, stops))}
    slowed = [run_of(run.steps["step_ms"] * (1 + slowdown), len(runs) + at) for at, run in enumerate(runs)]
    for _ in range(trials):
        places = (rng.integers(len(runs)) + np.arange(2 * most)) % len(runs)
        before, after = rng.permuted(places.reshape(-1, 2), axis=1).T
        for stop in stops:
            sides = [runs[at] for at in before[:stop]], [slowed[at] for at in after[:stop]]
            if not (comparison := _compare(*sides, True, threshold, tags)).is_open:
                break
        ends.append((comparison.main.verdict, bool(comparison.gate_failure), stop))
    verdicts, gated, repeats = zip(*ends, strict=True)
    return Stopped({word: n / trials for word, n in Counter(verdicts).most_common()}, fmean(gated), fmean(repeats))


def _compare(
    baseline: list[Run],
    candidate: list[Run],
    paired: bool,
    threshold: float = DEFAULT_THRESHOLD,
    tags: dict[str, str] | None = None,
) -> Comparison:
    for side in (baseline, candidate):
        for repeat, run in enumerate(side):
            run.tags = {StudyTag.INVOCATION: "one", StudyTag.REPEAT: str(repeat), **(tags or {})} if paired else {}
    return compare(RunSet("a", baseline), RunSet("b", candidate), main_metric("step_ms", []), threshold, 1)


def read_recording(path: Path) -> list[Run]:
    table = pd.read_csv(path).rename(columns=lambda name: name.strip().lower()).dropna(how="all")
    column = "step_ms" if "step_ms" in table else "wall_ms"
    if "run" not in table or column not in table:
        raise ValueError(f"split at commas, its first line has {list(table.columns)}")
    if not (times := table[column].astype(float)).gt(0).all():
        raise ValueError(f"every row needs a positive {column}")
    runs = [run_of(each, number) for number, (_, each) in enumerate(times.groupby(table["run"], sort=False))]
    if len(runs) < 4 or any(run.timed_steps.empty for run in runs):
        raise ValueError(f"it takes 4 runs, each of over {_WARMUP_STEPS} steps")
    return runs


def simulated_runs(noise: float, count: int) -> list[Run]:
    """Their means vary by `noise`, and their steps by 5%."""
    rng = np.random.default_rng(0)
    return [run_of(rng.lognormal(0, noise) * rng.lognormal(0, 0.05, 100), number) for number in range(count)]


def _print_until_decided(title: str, runs: list[Run], slowdowns: Sequence[float], trials: int) -> None:
    most = min(DEFAULT_MAX_REPEATS, len(runs) // 2)
    cases = [(0.0, threshold, naive) for threshold in (DEFAULT_THRESHOLD, 0) for naive in (False, True)]
    for slowdown, threshold, naive in cases + [(slowdown, DEFAULT_THRESHOLD, False) for slowdown in slowdowns]:
        found = until_decided(runs, slowdown, threshold, most, trials, naive)
        shares = ", ".join(f"{share:.1%} {verdict}" for verdict, share in found.verdicts.items())
        print(
            f"{title}, {slowdown:.0%} slower, threshold {threshold:.0%}{', a look after each repeat' * naive}: "
            f"{shares}; {found.gated:.1%} fail the gate; {found.repeats:.1f} of {most} repeats",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", nargs="?", type=Path, help="its runs in the order in which they ran")
    parser.add_argument("--trials", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--until-decided", action="store_true", help="measure that way of stopping instead")
    args = parser.parse_args()
    try:
        runs = read_recording(args.recording) if args.recording else []
    except (OSError, ValueError) as error:
        parser.error(f"Cannot read {args.recording} as a CSV file with the columns run and step_ms: {error}")
    if args.until_decided:
        if runs and len(runs) // 2 <= FIRST_REPEATS:
            parser.error(f"--until-decided takes a recording of at least {2 * FIRST_REPEATS + 2} runs.")
        _print_until_decided("Simulated, 2% noise", simulated_runs(0.02, 1000), (0.07, 0.1, 0.2), args.trials)
        if runs:
            _print_until_decided("Recorded", runs, (0.2, 0.5, 1, 2), args.trials)
        return
    for paired, kind in ((True, "paired"), (False, "unpaired")):
        for slowdown in (0.1, 0):
            verdicts = simulate(slowdown, 0.01, 5, paired, args.trials)
            shares = ", ".join(f"{count / args.trials:.1%} {verdict}" for verdict, count in verdicts.most_common())
            print(f"Simulated, {slowdown:.0%} slower, 1% noise, 5 {kind} repeats: {shares}")
        for repeats in (count for count in (2, 3, 5, 10, 20) if 2 * count <= len(runs)):
            called, gated = false_alarms(runs, repeats, paired, args.trials)
            print(f"Recorded, {repeats} {kind} repeats: {called:.1%} false verdicts, {gated:.1%} fail the gate")
    if runs:
        print(f"Flagged as unsettled: {sum(bool(unsettled_steps(run)) for run in runs)} of {len(runs)} runs")


if __name__ == "__main__":
    main()
