"""What differs between two groups of runs, and whether that makes them incomparable."""

import math
from typing import Any, NamedTuple

from recbench.analysis.runsets import RunSet
from recbench.records import StudyTag
from recbench.tracking.runs import Run

ABSENT = "(none)"

_NAMING = ("perf.run_name", "perf.experiment", "TORCHELASTIC_")
_KIND_OF_TAG = {"versions": "versions", "git": "versions", "hardware": "environment", "env": "environment"}
_HARDWARE = tuple(f"hardware.{part}" for part in ("device", "gpu", "gpu_memory_gib", "cpu", "cpu_cores"))
_WORK_TOLERANCE = 0.02
_SHAPE_TOLERANCE = 0.05


class Difference(NamedTuple):
    kind: str
    key: str
    baseline: str
    candidate: str


def differences(baseline: RunSet, candidate: RunSet) -> list[Difference]:
    before, after = _settings(baseline), _settings(candidate)
    return [
        Difference(*key, " or ".join(before.get(key, [ABSENT])), " or ".join(after.get(key, [ABSENT])))
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key)
    ]


def incomparable(baseline: RunSet, candidate: RunSet, found: list[Difference]) -> list[str]:
    reasons = []
    if hardware := [each for each in found if each.key in _HARDWARE]:
        parts = "; ".join(f"{each.key.partition('.')[2]}: {each.baseline} and {each.candidate}" for each in hardware)
        reasons.append(f"their hardware differs ({parts})")
    sizes = baseline.tag(StudyTag.SIZE), candidate.tag(StudyTag.SIZE)
    if all(sizes) and sizes[0] != sizes[1]:
        reasons.append(f"their size differs ({sizes[0]} and {sizes[1]})")
    ranks = [len(group.ranked[0].ranks) if group.ranked else 0 for group in (baseline, candidate)]
    if all(ranks) and ranks[0] != ranks[1]:
        reasons.append(f"they ran on different hardware ({ranks[0]} and {ranks[1]} ranks)")
    if workload := workload_difference(baseline, candidate):
        reasons.append(workload)
    return [f"{baseline.name} and {candidate.name} may not be comparable: {reason}." for reason in reasons]


def mixed_repeats(group: RunSet) -> list[str]:
    """A name that was reused after a change pools runs of different things."""
    mixed = [
        key
        for (kind, key), values in _settings(group).items()
        if len(values) > 1 and kind != "tags" and "seed" not in key
    ]
    return [f"The runs of {group.name} are not repeats of one thing: {', '.join(mixed[:5])} differ."] if mixed else []


def workload_difference(baseline: RunSet, candidate: RunSet) -> str | None:
    """By the batches that were trained on, whatever made them."""
    if not baseline.ranked or not candidate.ranked:
        return None
    runs = baseline.ranked[0], candidate.ranked[0]
    if runs[0].json("benchmark").get("workload") != runs[1].json("benchmark").get("workload"):
        return "their workload differs (in what is benchmarked)"
    lost = [{name for name in run.steps if name.endswith("/out_of_memory")} for run in runs]
    if unshared := sorted(name.partition("/")[0] for name in lost[0] ^ lost[1]):
        return f"their workload differs (only one of them ran out of memory at {', '.join(unshared)})"
    common = min(len(run.steps) for run in runs)
    for column in ("samples", "tokens"):
        if all(column in run.steps for run in runs):
            before, after = (run.steps[column].head(common).mean() for run in runs)
            if not math.isclose(before, after, rel_tol=_WORK_TOLERANCE):
                return f"their workload differs ({before:,.0f} and {after:,.0f} {column} a step)"
    features = [_flatten(run.json("workload").get("features")) for run in runs]
    if all(features) and features[0].keys() != features[1].keys():
        return "their workload differs (in its features)"
    for key in features[0].keys() & features[1].keys():
        if key.endswith(("length_mean", "unique_share")):
            before, after = (float(each[key]) for each in features)
            if not math.isclose(before, after, rel_tol=_SHAPE_TOLERANCE):
                return f"their workload differs ({key} is {before:.3g} and {after:.3g})"
    return None


def _settings(group: RunSet) -> dict[tuple[str, str], list[str]]:
    """Each setting's distinct values among the runs."""
    runs = [_settings_of(run) for run in group.examined]
    return {key: sorted({run.get(key, ABSENT) for run in runs}) for key in set().union(*runs)}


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


def _flatten(nested: Any, prefix: str = "") -> dict[str, str]:
    if not isinstance(nested, dict):
        return {} if nested is None else {prefix.removesuffix("."): str(nested)}
    return {path: leaf for key, value in nested.items() for path, leaf in _flatten(value, f"{prefix}{key}.").items()}
