"""Tells which of many runs share their hardware, size and workload, while reading the step records of only a few."""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache

import pyarrow as pa
import pyarrow.parquet as pq

from recbench.analysis.differences import differences, incomparable
from recbench.analysis.metrics import value_of
from recbench.analysis.runsets import RunSet
from recbench.records import DIVERGED_TAG, StudyTag
from recbench.tracking.runs import STEPS_ARTIFACT, Run

_OF_NO_ACCOUNT = re.compile(r"^perf\.|seed")
_OF_THE_WORKLOAD = re.compile(r"^data\.(?!(workers|persistent_workers|pool|batches|eval_batches)$)|batch_size$")
_MOST_VALUES = 20
_SAMPLES_TOLERANCE = 0.02


def known_divergence(run: Run) -> int | None:
    """Reading every run's rows would be slow. An older run has no tag, but its series of losses ends badly."""
    ends_well = abs(run.metrics.get("train/loss", 0)) < sys.float_info.max  # What SQL stores keep for infinity.
    return None if ends_well and DIVERGED_TAG not in run.tags else run.diverged_at


def known_flaw(run: Run) -> str | None:
    """Why its figures are of no use. It follows "they"."""
    if run.status != "FINISHED":
        return {"FAILED": "failed", "KILLED": "were killed"}.get(run.status, "have not finished")
    step = known_divergence(run) if has_summary(run) else run.diverged_at
    return None if step is None else "diverged"


def has_summary(run: Run) -> bool:
    return "step_ms.mean" in run.metrics


class Setups:
    """Runs that agree in all that the store lists of them are taken to be alike, and the latest stands for them."""

    def __init__(self, runs: list[Run]) -> None:
        values = defaultdict(set)
        for run in runs:
            for key, value in run.params.items():
                values[key].add(value)
        # A param that is new in most runs, such as a folder for the output, names a run and is no setting.
        most = max(2, min(_MOST_VALUES, len(runs) // 2))
        self._settings = [
            key
            for key, seen in values.items()
            if not _OF_NO_ACCOUNT.search(key) and (len(seen) <= most or _OF_THE_WORKLOAD.search(key))
        ]
        self._kinds = {
            run: (*map(_without_root, map(run.params.get, self._settings)), *_circumstances(run)) for run in runs
        }
        self._latest = {kind: run for run, kind in self._kinds.items()}
        self._known: dict[tuple[Run, Run], str | None] = {}

    def settings(self, run: Run) -> Hashable:
        """Equal for repeats of one config."""
        return tuple(map(_portable, map(run.params.get, self._settings)))

    def is_changed(self, param: str, before: str, after: str) -> bool:
        """Whether it is a setting, and differs in more than its spelling."""
        return param in self._settings and _portable(before) != _portable(after)

    def difference(self, run: Run, reference: Run) -> str | None:
        """Why `run` does not compare with `reference`, as a clause."""
        pair = self._latest[self._kinds[run]], self._latest[self._kinds[reference]]
        if pair not in self._known:
            self._known[pair] = None if pair[0] is pair[1] else _difference(*pair)
        return self._known[pair]

    def unlike(self, reference: Run) -> dict[Run, str]:
        return {run: difference for run in self._kinds if (difference := self.difference(run, reference))}


def _circumstances(run: Run) -> tuple[Hashable, ...]:
    hardware = frozenset((key, value) for key, value in run.tags.items() if key.startswith("hardware."))
    work = (f"{_mean(run, column) or 0:.3g}" for column in ("samples", "tokens"))
    return hardware, run.tags.get(StudyTag.SIZE), _unstated_ranks(run), *work


def _mean(run: Run, column: str) -> float | None:
    return run.metrics.get(f"{column}.mean") if has_summary(run) else value_of(column, run)


def _unstated_ranks(run: Run) -> int | None:
    """A user's own loop has no param for them."""
    if run.params.get("trainer.devices", "").isdecimal() or not (path := run.artifacts.fetch(STEPS_ARTIFACT)):
        return None
    with suppress(pa.ArrowException, OSError, KeyError):
        return len(pq.ParquetFile(path).read(["rank"], use_threads=False)["rank"].unique())
    return None


def _difference(run: Run, reference: Run) -> str | None:
    sides = RunSet("", [run]), RunSet("", [reference])
    if reasons := incomparable(*sides, differences(*sides)):
        return reasons[0].partition(": ")[2].removesuffix(".")
    ours, theirs = _mean(run, "samples"), _mean(reference, "samples")
    if ours and theirs and not math.isclose(ours, theirs, rel_tol=_SAMPLES_TOLERANCE):
        return f"their workload differs ({ours:,.6g} and {theirs:,.6g} samples a step)"
    # A key that only one has is an option that some commit has added.
    for key in sorted(run.params.keys() & reference.params.keys()):
        values = run.params[key], reference.params[key]
        if _OF_THE_WORKLOAD.search(key) and not _OF_NO_ACCOUNT.search(key) and len(set(map(_portable, values))) > 1:
            return f"their workload differs ({key} is {values[0]} and {values[1]})"
    return None


@lru_cache(maxsize=4096)
def _portable(value: str | None) -> str | None:
    """A file goes by its name, as each checkout has its own folder, and so does a class, which may move."""
    return value and re.sub(r"^[^\[{]*/(?=.)|(?<=')[^']*/(?=[^'])|^recbench\.[a-z_.]+(?=[A-Z])", "", value)


def _without_root(value: str | None) -> str | None:
    """Relative paths to files of one name may well be to other data, which the runs' own records then show."""
    return _portable(value) if value and value.startswith(("/", "['/")) else value
