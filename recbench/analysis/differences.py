"""What differs between two sets of runs, and whether that makes them incomparable."""

import json
import math
import re
from statistics import fmean
from typing import Any, NamedTuple

from recbench.analysis.runsets import RunSet
from recbench.records import StudyTag, dotted_items
from recbench.tracking.runs import Run

ABSENT = "(none)"

_NAMING = ("perf.run_name", "perf.experiment", "TORCHELASTIC_", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
_KIND_OF_TAG = {"versions": "versions", "git": "versions", "hardware": "environment", "env": "environment"}
_HARDWARE = tuple(
    f"hardware.{part}" for part in ("device", "gpu", "gpu_memory_gib", "cpu", "cpu_cores", "usable_cores")
)
_NOT_ALWAYS_KNOWN = ("hardware.usable_cores", "versions.nccl")
"""A run that lacks one of these, as older ones do, does not differ in it."""
_OWN_CLASS_PATH = re.compile(r"(?<![\w.])recbench(?:\.[a-z_][a-z0-9_]*)+(?=\.[A-Z])")
_BATCHING = ("data.batch_size", "data.batches", "data.eval_batches", "data.workers", "data.persistent_workers")
_SAMPLES_TOLERANCE = 0.001
_WORK_TOLERANCE = 0.02
_SHAPE_TOLERANCE = 0.05
_LEAST_COUNTED_SHARE = 0.75
_STANDARD_ERRORS = 4


class Difference(NamedTuple):
    kind: str
    key: str
    baseline: str
    candidate: str


def differences(baseline: RunSet, candidate: RunSet) -> list[Difference]:
    before, after = _settings(baseline), _settings(candidate)
    found = []
    for key in sorted(before.keys() | after.keys()):
        old, new = before.get(key, [ABSENT]), after.get(key, [ABSENT])
        if key[1] in _NOT_ALWAYS_KNOWN and ABSENT in (*old, *new):
            continue
        if set(map(_without_modules, old)) != set(map(_without_modules, new)):
            found.append(Difference(*key, " or ".join(old), " or ".join(new)))
    return found


def incomparable(baseline: RunSet, candidate: RunSet, found: list[Difference]) -> list[str]:
    reasons = []
    # A run that failed at its start has noted none.
    noted = all(
        any(key in run.tags for run in side.usable_or_all for key in _HARDWARE) for side in (baseline, candidate)
    )
    hardware = [each for each in found if each.key in _HARDWARE]
    if hardware and (noted or (baseline.usable and candidate.usable)):
        parts = "; ".join(f"{each.key.partition('.')[2]}: {each.baseline} and {each.candidate}" for each in hardware)
        reasons.append(f"their hardware differs ({parts})")
    sizes = baseline.tag(StudyTag.SIZE), candidate.tag(StudyTag.SIZE)
    if all(sizes) and sizes[0] != sizes[1]:
        reasons.append(f"their size differs ({sizes[0]} and {sizes[1]})")
    ranks = [len(run_set.usable[0].ranks) if run_set.usable else 0 for run_set in (baseline, candidate)]
    if all(ranks) and ranks[0] != ranks[1]:
        reasons.append(f"they ran on different hardware ({ranks[0]} and {ranks[1]} ranks)")
    if workload := workload_difference(baseline, candidate):
        reasons.append(workload)
    return [f"{baseline.name} and {candidate.name} may not be comparable: {reason}." for reason in reasons]


def mixed_repeats(run_set: RunSet) -> list[str]:
    """A name that was reused after a change pools runs of different things."""
    mixed = [
        key
        for (kind, key), values in _settings(run_set).items()
        if len(set(map(_without_modules, values))) > 1 and kind != "tags" and "seed" not in key
    ]
    return [f"The runs of {run_set.name} are not repeats of one thing: {', '.join(mixed[:5])} differ."] if mixed else []


def counts_only_some_steps(run_set: RunSet) -> bool:
    """A count may then be of its own step, or of all since the last count."""
    counted = (run.timed_steps["samples"].notna().mean() for run in run_set.usable if "samples" in run.timed_steps)
    return any(share < _LEAST_COUNTED_SHARE for share in counted)


def differing_samples(baseline: RunSet, candidate: RunSet) -> tuple[float, float] | None:
    """Each side's samples a step, if both have counted them, and they differ."""
    if counts_only_some_steps(baseline) or counts_only_some_steps(candidate):
        return None
    sides = [run_set.usable for run_set in (baseline, candidate)]
    # Over as many steps, or a short last batch would tell a run from a longer one.
    common = min((len(run.steps) for runs in sides for run in runs if "samples" in run.steps), default=0)
    counts = [[count for run in runs if (count := _samples(run, common)) > 0] for runs in sides]
    if not all(counts):
        return None
    before, after = map(fmean, counts)
    return None if math.isclose(before, after, rel_tol=_SAMPLES_TOLERANCE) else (before, after)


def workload_difference(baseline: RunSet, candidate: RunSet) -> str | None:
    """By the samples that were trained on, whatever made them, and however many of them make a step."""
    sides = [run_set.usable or run_set.diverged for run_set in (baseline, candidate)]
    if not all(sides):
        return None
    runs = sides[0][0], sides[1][0]
    benchmarked = (json.dumps(run.json("benchmark").get("workload"), sort_keys=True) for run in runs)
    if len(set(map(_without_modules, benchmarked))) > 1:
        return "their workload differs (in what is benchmarked)"
    lost = [{name for name in run.steps if name.endswith("/out_of_memory")} for run in runs]
    if unshared := sorted(name.partition("/")[0] for name in lost[0] ^ lost[1]):
        return f"their workload differs (only one of them ran out of memory at {', '.join(unshared)})"
    common = min(len(run.steps) for run in runs)
    samples = [_samples(run, common) for run in runs]
    counted = all("samples" in run.steps for run in runs) and min(samples) > 0
    rebatched = counted and not math.isclose(samples[0], samples[1], rel_tol=_SAMPLES_TOLERANCE)
    if all("tokens" in run.steps for run in runs) and (tokens := _token_difference(runs, common, rebatched)):
        return f"their workload differs ({tokens})"
    features = [_flatten(run.json("workload").get("features")) for run in runs]
    if all(features) and features[0].keys() != features[1].keys():
        return "their workload differs (in its features)"
    shapes = ["length_mean", "unique_share"]
    if rebatched and (settings := _data_settings(runs[0])) == _data_settings(runs[1]):
        # A larger batch repeats more of its ids. And from one source, lengths differ only by which were drawn.
        shapes = [] if settings else ["length_mean"]
    for key in features[0].keys() & features[1].keys():
        if key.endswith(tuple(shapes)):
            before, after = (float(each[key]) for each in features)
            if not math.isclose(before, after, rel_tol=_SHAPE_TOLERANCE):
                return f"their workload differs ({key} is {before:.3g} and {after:.3g})"
    return None


def _samples(run: Run, steps: int) -> float:
    """The mean of the first steps'. 0 if they were not counted."""
    counted = run.steps["samples"].head(steps).dropna() if "samples" in run.steps else ()
    return fmean(counted) if len(counted) else run.metrics.get("samples.mean", 0)


def _token_difference(runs: tuple[Run, Run], steps: int, rebatched: bool) -> str | None:
    """Batches of another size hold other samples, whose lengths differ by chance too."""
    tokens = [
        run.steps["tokens"] / run.steps["samples"] if rebatched else run.steps["tokens"].head(steps) for run in runs
    ]
    before, after = (each.mean() for each in tokens)
    chance = _STANDARD_ERRORS * math.hypot(*(each.sem() for each in tokens if each.count() > 1)) if rebatched else 0
    if math.isclose(before, after, rel_tol=_WORK_TOLERANCE, abs_tol=chance):
        return None
    return (
        f"{before:,.1f} and {after:,.1f} tokens a sample"
        if rebatched
        else f"{before:,.0f} and {after:,.0f} tokens a step"
    )


def _data_settings(run: Run) -> dict[str, str]:
    settings = {key: value for key, value in run.params.items() if key.startswith("data.") and key not in _BATCHING}
    return {key: _without_modules(value) for key, value in settings.items()}


def _without_modules(value: str) -> str:
    """Configs give a class by the module that holds it, and recbench's own classes move between versions."""
    return _OWN_CLASS_PATH.sub("recbench", value)


def _settings(run_set: RunSet) -> dict[tuple[str, str], list[str]]:
    """Each setting's distinct values among the runs."""
    runs = [_settings_of(run) for run in run_set.usable_or_all]
    return {
        key: sorted({run.get(key, ABSENT) for run in runs if key in run or key[1] not in _NOT_ALWAYS_KNOWN})
        for key in set().union(*runs)
    }


def _settings_of(run: Run) -> dict[tuple[str, str], str]:
    environment = run.json("environment")
    settings = {("config", key): value for key, value in run.params.items()}
    for key, value in run.tags.items():
        if not key.startswith(("mlflow.", "recbench.")):
            settings[_KIND_OF_TAG.get(key.partition(".")[0], "tags"), key] = value
    others = {"env": environment.get("variables"), "matmul_precision": environment.get("float32_matmul_precision")}
    settings |= {("environment", key): value for key, value in _flatten(others).items()}
    settings |= {("kernels", key): value for key, value in _flatten(run.json("kernels")).items()}
    return {key: value for key, value in settings.items() if not key[1].removeprefix("env.").startswith(_NAMING)}


def _flatten(nested: Any) -> dict[str, str]:
    """An artifact of the name may be a user's own, with any content."""
    items = dotted_items(nested) if isinstance(nested, dict) else ()
    return {key: str(value) for key, value in items if value not in (None, {})}
