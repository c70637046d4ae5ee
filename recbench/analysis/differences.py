"""What differs between two sets of runs, and whether that makes them incomparable."""

import json
import math
import re
from typing import Any, NamedTuple

from recbench.analysis.runsets import RunSet
from recbench.records import StudyTag, dotted_items
from recbench.tracking.runs import Run

ABSENT = "(none)"

_NAMING = ("perf.run_name", "perf.experiment", "TORCHELASTIC_")
_KIND_OF_TAG = {"versions": "versions", "git": "versions", "hardware": "environment", "env": "environment"}
_HARDWARE = tuple(f"hardware.{part}" for part in ("device", "gpu", "gpu_memory_gib", "cpu", "cpu_cores"))
_OWN_CLASS_PATH = re.compile(r"(?<![\w.])recbench(?:\.[a-z_][a-z0-9_]*)+(?=\.[A-Z])")
_WORK_TOLERANCE = 0.02
_SHAPE_TOLERANCE = 0.05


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
        if set(map(_without_modules, old)) != set(map(_without_modules, new)):
            found.append(Difference(*key, " or ".join(old), " or ".join(new)))
    return found


def incomparable(baseline: RunSet, candidate: RunSet, found: list[Difference]) -> list[str]:
    reasons = []
    if hardware := [each for each in found if each.key in _HARDWARE]:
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


def workload_difference(baseline: RunSet, candidate: RunSet) -> str | None:
    """By the batches that were trained on, whatever made them."""
    if not baseline.usable or not candidate.usable:
        return None
    runs = baseline.usable[0], candidate.usable[0]
    benchmarked = (json.dumps(run.json("benchmark").get("workload"), sort_keys=True) for run in runs)
    if len(set(map(_without_modules, benchmarked))) > 1:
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


def _without_modules(value: str) -> str:
    """Configs give a class by the module that holds it, and recbench's own classes move between versions."""
    return _OWN_CLASS_PATH.sub("recbench", value)


def _settings(run_set: RunSet) -> dict[tuple[str, str], list[str]]:
    """Each setting's distinct values among the runs."""
    runs = [_settings_of(run) for run in run_set.usable_or_all]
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


def _flatten(nested: Any) -> dict[str, str]:
    """An artifact of the name may be a user's own, with any content."""
    items = dotted_items(nested) if isinstance(nested, dict) else ()
    return {key: str(value) for key, value in items if value not in (None, {})}
