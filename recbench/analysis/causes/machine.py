"""The causes that lie in the machine: too few free cores, and a GPU whose clock is held down."""

import math
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from recbench.analysis.causes.cost import NEVER_HEALTHY, Cost, StepMatrix, blamed_rank
from recbench.analysis.metrics import over_repeats
from recbench.analysis.runsets import RunSet
from recbench.columns import THROTTLE_REASONS

_HEALTHY = "power"  # A busy H100 sits at its power limit.
LEAST_WAIT_SHARE = 0.1
_LEAST_WAIT_SHARE_OF_RANKS = 0.25  # With a core each, they lose up to 15% to their own backend's threads.
_LEAST_CLOCK_CHANGE, _LEAST_POWER_CHANGE, _LEAST_THROTTLED_SHARE = 0.05, 0.05, 0.1


class MachineState(NamedTuple):
    """Over a set's timed steps. What was not measured is None."""

    wait_share: float | None
    """Of the step, for which the training thread had no core."""
    clock_mhz: float | None
    power_w: float | None
    throttled: dict[str, float]
    """The share of the steps, by reason."""
    ranks: int

    @classmethod
    def of(cls, run_set: RunSet) -> Self:
        runs = run_set.usable_or_all
        step_ms, wait_ms, clock, power = (
            over_repeats(name, runs) for name in ("step_ms", "cpu_wait_ms", "gpu_clock_mhz", "gpu_power_w")
        )
        shares = {reason: over_repeats(f"throttled/{reason}", runs) for reason in THROTTLE_REASONS}
        throttled = {reason: share for reason, share in shares.items() if share is not None}
        wait_share = wait_ms / step_ms if step_ms and wait_ms is not None else None
        return cls(wait_share, clock, power, throttled, max(len(run.ranks) for run in runs))

    @property
    def is_busy(self) -> bool:
        return (self.wait_share or 0) >= _least_wait_share(self.ranks)

    @property
    def reasons(self) -> list[str]:
        return [reason for reason, share in self.throttled.items() if share >= _LEAST_THROTTLED_SHARE]

    @property
    def faults(self) -> set[str]:
        return set(self.reasons) - {_HEALTHY}

    def clock_in_words(self) -> str:
        facts = [f"at {self.power_w:,.0f} W"] if self.power_w else []
        facts += [f"held down by {_in_words(self.reasons)}"] if self.reasons else []
        return f"{self.clock_mhz:,.0f} MHz" + (f" ({', '.join(facts)})" if facts else "")


def machine_differences(baseline: RunSet, candidate: RunSet) -> list[str]:
    before, after = MachineState.of(baseline), MachineState.of(candidate)
    found = []
    if before.wait_share is not None and after.wait_share is not None:
        if abs(after.wait_share - before.wait_share) >= LEAST_WAIT_SHARE / 2:
            found.append(f"they waited for a core for {before.wait_share:.0%} and {after.wait_share:.0%} of a step")
    elif before.is_busy or after.is_busy:
        found.append(f"one waited for a core for {before.wait_share or after.wait_share:.0%} of a step")
    if before.clock_mhz and after.clock_mhz:
        apart = abs(after.clock_mhz / before.clock_mhz - 1) >= _LEAST_CLOCK_CHANGE
        if apart or before.faults != after.faults:
            found.append(f"their GPUs ran at {before.clock_in_words()} and {after.clock_in_words()}")
    return [f"{baseline.name} and {candidate.name} met the machine in different states: {each}." for each in found]


def busy_machine(matrix: StepMatrix) -> Cost:
    held_up = waited = matrix["cpu_wait_ms"]
    worst = waited.max(axis=1).mean()
    evidence = (
        f"The training thread was ready, and had no core, for {worst:,.2f} ms a step, which is "
        f"{worst / matrix.step_ms.mean():.0%} of it."
    )
    if matrix.gpu_busy_ms is not None:
        held_up = np.minimum(waited, np.maximum(matrix.step_ms - matrix.gpu_busy_ms, 0)[:, None])
        evidence += " It counts for no more than the GPU was idle."
    elif matrix.on_gpu:
        evidence += " That is the most that it cost: the GPU may have had work queued, which a trace would show."
    # What an idle machine has too is no finding, however low the threshold.
    is_busy = worst >= _least_wait_share(len(matrix.ranks)) * matrix.step_ms.mean()
    return matrix.host_cost("busy_machine", held_up, evidence, 1 if is_busy else math.inf)


def throttling(matrix: StepMatrix) -> Cost:
    by_reason = {reason: matrix[f"throttled/{reason}"] for reason in THROTTLE_REASONS if reason != _HEALTHY}
    throttled, clocks = np.sum(list(by_reason.values()), axis=0) > 0, matrix["gpu_clock_mhz"]
    if not (hit := throttled.any(axis=1)).any():
        return Cost("throttling", 0)
    reasons = _in_words([reason for reason, shares in by_reason.items() if shares.any()])
    evidence = f"The GPU was held down by {reasons} in {hit.sum():,} of {len(hit):,} steps"
    evidence += f", to {clocks[throttled].mean():,.0f} MHz." if clocks.any() else "."
    rank, steps = blamed_rank(throttled.sum(axis=0), matrix.ranks), matrix.steps[hit].tolist()
    ms = matrix.cost_of_steps(hit, ~hit)
    if ms is None and clocks[~throttled].any():
        free = np.median(clocks[~throttled])
        ms = float((matrix.step_ms * np.maximum(1 - clocks.min(axis=1) / free, 0))[hit].sum() / len(hit))
        evidence += f" The cost is estimated from the {free:,.0f} MHz of the others."
    if ms is None:
        return Cost(
            "throttling",
            0,
            f"{evidence} Only a run at a higher clock could tell what that costs.",
            rank,
            steps,
            tolerance=0,
        )
    return Cost("throttling", ms, evidence, rank, steps, tolerance=NEVER_HEALTHY)


def throttling_change(baseline: RunSet, candidate: RunSet, own: Cost) -> Cost | None:
    """What the slower side's lower clock costs it, if its time goes by the clock. None if the clocks say nothing."""
    sides = [(MachineState.of(run_set), run_set) for run_set in (baseline, candidate)]
    if not all(state.clock_mhz for state, _ in sides):
        return None
    (low, slowed), (high, other) = sorted(sides, key=lambda side: side[0].clock_mhz or 0)
    lost = 1 - (low.clock_mhz or 0) / (high.clock_mhz or 1)
    # A program that draws more power brings the limit on itself, and an idle GPU lowers its clock for no reason.
    draws_more = (low.power_w or 0) > (1 + _LEAST_POWER_CHANGE) * (high.power_w or np.inf)
    unheld = bool(low.throttled) and not low.reasons
    if not lost or (not low.faults and (lost < _LEAST_CLOCK_CHANGE or draws_more or unheld)):
        return None
    ms = lost * (over_repeats("step_ms", slowed.usable_or_all) or 0)
    evidence = (
        f"The GPU of {slowed.name} ran at {low.clock_in_words()}, and that of {other.name} at {high.clock_in_words()}. "
        "The cost is estimated from the two clocks."
    )
    return replace(own, ms_per_step=ms if slowed is candidate else -ms, evidence=evidence, tolerance=1)


def _least_wait_share(ranks: int) -> float:
    return _LEAST_WAIT_SHARE_OF_RANKS if ranks > 1 else LEAST_WAIT_SHARE


def _in_words(reasons: list[str]) -> str:
    return " and ".join(THROTTLE_REASONS[reason] for reason in reasons)
