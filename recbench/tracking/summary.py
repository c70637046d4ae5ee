"""From every rank's step records to one series for each column, and to a run's summary. None of it needs a store."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from recbench import columns
from recbench.columns import HEADLINE_METRICS, INDEX_COLUMNS, QUANTILES, THROTTLE_REASONS, TIMED_STEPS_SERIES
from recbench.records import StepRow
from recbench.tracking.disk import write_whole
from recbench.tracking.spool import Spool, StepReader

STEPS_LOGGED_SINGLY = 2000
_WINDOWS_PER_DOUBLING = 250
_LOGGED_STATISTICS = ("mean", "p50", "p90", "max")
_STEP_STATISTICS = (*_LOGGED_STATISTICS, "p99")  # With the tail that `compare` checks.
_STEPS_TO_DIVERGE = 3
_MEASURED = {"gpu_alloc_gib": "measured_gpu_alloc_gib", "rss_gib": "measured_rss_gib"}


def to_frame(rows: list[StepRow]) -> pd.DataFrame:
    """A table has NaN for a loss that was not reported too, so `loss_not_finite` tells the two apart."""
    names = dict.fromkeys([*INDEX_COLUMNS, *(column for row in rows for column in row)])
    frame = pd.DataFrame(rows, columns=list(names), dtype=float)
    return with_index_types(frame.assign(loss_not_finite=[not math.isfinite(row.get("loss", 0)) for row in rows]))


def with_index_types(rows: pd.DataFrame) -> pd.DataFrame:
    """Only a profiled run's rows say whether they were traced, and older rows do not say which loss was NaN."""
    flags = {flag: rows[flag].eq(True) if flag in rows else False for flag in ("warmup", "traced", "loss_not_finite")}
    if "loss" in rows and "loss_not_finite" not in rows:
        flags["loss_not_finite"] = _infer_not_finite(rows)
    return rows.assign(**flags, rank=rows["rank"].astype("int32"), step=rows["step"].astype("int64"))


def _infer_not_finite(rows: pd.DataFrame) -> pd.Series:
    """A loss that was NaN stays so, for much longer than any gap between the reports before."""
    losses = rows["loss"]
    if losses.isna().all():  # The column is there, so a loss was reported.
        return losses.isna()
    flags = np.isinf(losses)
    for rank, own in rows.sort_values("step").groupby("rank") if losses.hasnans else ():
        if len(steps := own["step"][own["loss"].notna()].to_numpy()):
            periods, last = np.diff(steps, prepend=own["step"].iloc[0] - 1), own.iloc[-1]
            # A batch that was skipped has no backward pass either.
            had_a_loss = periods.max() == 1 and last.get("backward_ms", 0) > 0
            if had_a_loss or last["step"] - steps[-1] >= _STEPS_TO_DIVERGE * periods.max():
                flags |= (rows["rank"] == rank) & (rows["step"] >= steps[-1] + periods[-1])
    return flags


def diverged_at(steps: pd.DataFrame) -> int | None:
    """The first step in which the loss was NaN or infinite on any rank."""
    if "loss" not in steps or not steps["loss_not_finite"].any():
        return None
    return int(steps["loss_not_finite"].idxmax())


def timed(rows: pd.DataFrame) -> pd.DataFrame:
    """Those that summaries and verdicts use."""
    return rows[_is_timed(rows)]


def across_ranks(rows: pd.DataFrame) -> pd.DataFrame:
    """One record for each step that every rank finished, with each column reduced as `columns.py` says."""
    if rows["rank"].nunique() == 1:  # A tenth of the time.
        alone = dict(rows.drop(columns="rank").set_index("step").sort_index().items())
        return pd.DataFrame(alone | _table_rates(alone))
    by_step = rows.groupby("step")
    combined = {}
    for column in rows.columns.drop(["rank", "step"]):
        match columns.reduction(column):
            case "mean":
                combined[column] = _mean_loss(rows, rows["step"])
            case "sum":
                combined[column] = by_step[column].sum(min_count=1)
            case extreme:
                combined[column] = by_step[column].agg(extreme)
    return pd.DataFrame(combined | _table_rates(combined))[by_step.size() == rows["rank"].nunique()]


def statistic_of(steps: pd.DataFrame, column: str, statistic: str) -> float | None:
    """Over the steps after warm-up. What MLflow shows and what `compare` judges both come from here."""
    values, meaning = steps[column], columns.column(column)
    if column == "loss":
        values = values.mask(steps["loss_not_finite"])
    if not meaning.traced_only:
        values = values[_is_timed(steps)]
    if meaning.occasional and statistic == "mean" and values.notna().any():
        values = values.fillna(0)
    if (values := values.dropna().astype(float)).empty:
        return None
    return float(values.mean() if statistic == "mean" else values.quantile(QUANTILES[statistic]))


def summarize(steps: pd.DataFrame, ranks: int, peak_tflops: float | None) -> dict[str, float]:
    """The metrics that are logged for a run: each column's statistics, and its throughput."""
    summary = {
        f"{column}.{statistic}": value
        for column in _measured(steps)
        for statistic in (_STEP_STATISTICS if column == "step_ms" else _LOGGED_STATISTICS)
        if not column.startswith("throttled/")
        and column != "loss"
        and (value := statistic_of(steps, column, statistic)) is not None
    }

    steps = timed(steps)
    summary |= _of_the_gpus(steps)
    rates = {
        "samples": ("samples_per_s", 1),
        "tokens": ("tokens_per_s", 1),
        "flops": ("tflops", 1e12 * ranks),
    }
    for column, (name, unit) in rates.items():
        if f"{column}.mean" in summary and "step_ms.mean" in summary:
            # Every step has samples, even where they could not be counted.
            counted = steps.dropna(subset=column) if column == "samples" else steps
            summary[name] = counted[column].sum() / unit / (counted["step_ms"].sum() / 1000)
    if peak_tflops and "tflops" in summary:
        summary["mfu"] = summary["tflops"] / peak_tflops
    # MLflow's run list shows every digit.
    return {name: float(f"{value:.5g}") for name, value in summary.items()}


def headline(steps: pd.DataFrame, ranks: int, peak_tflops: float | None) -> dict[str, float]:
    """The part of the summary that MLflow's run list shows."""
    needed = {*INDEX_COLUMNS, "samples", "flops", *(columns.split_statistic(name)[0] for name in HEADLINE_METRICS)}
    summary = summarize(steps[[name for name in steps.columns if name in needed]], ranks, peak_tflops)
    return {name: summary[name] for name in HEADLINE_METRICS if name in summary}


def _of_the_gpus(timed_steps: pd.DataFrame) -> dict[str, float]:
    """Their energy and their throttling, for which a step counts by its length."""
    found = {}
    for reason in THROTTLE_REASONS:
        if (column := f"throttled/{reason}") in timed_steps and len(steps := timed_steps.dropna(subset=column)):
            found[f"throttled_share/{reason}"] = np.average(steps[column], weights=steps["step_ms"])
    steps = timed_steps.reindex(columns=["gpu_power_w", "step_ms", "samples"]).dropna()
    if samples := steps["samples"].sum():
        found["joules_per_sample"] = (steps["gpu_power_w"] * steps["step_ms"]).sum() / 1000 / samples
    return found


def window_start(step: np.ndarray) -> np.ndarray:
    """The first step of each step's window. Windows do not depend on how long the run will be."""
    doublings = np.floor(np.log2(np.maximum(step / STEPS_LOGGED_SINGLY, 1))).astype(np.int64)
    width = np.where(step < STEPS_LOGGED_SINGLY, 1, STEPS_LOGGED_SINGLY // _WINDOWS_PER_DOUBLING * 2**doublings)
    return step - step % width


def series_points(steps: pd.DataFrame) -> Iterator[tuple[str, float, float, int]]:
    """(key, value, time, step) for each window: its largest value at the step where it fell, and its mean loss."""
    window = pd.Series(window_start(steps.index.to_numpy()), index=steps.index)
    series = {"train/loss" if column == "loss" else f"step/{column}": steps[column] for column in _measured(steps)}
    if "step_ms" in steps:
        series.setdefault(TIMED_STEPS_SERIES, steps["step_ms"].where(_is_timed(steps)))
    for key, every in series.items():
        if key == "train/loss":
            reported = _with_a_loss(steps)
            at = window[reported.index].drop_duplicates(keep="last").index
            values = _mean_loss(reported, window[reported.index])
        else:
            at = every.dropna().groupby(window).idxmax()
            values = every.loc[at]
        for value, end_time, step in zip(values, steps["end_time"].loc[at], at, strict=True):
            yield key, float(value), float(end_time), int(step)


def _table_rates(counts: dict[str, pd.Series]) -> dict[str, pd.Series]:
    """Rates come from the ranks' summed counts, as they cannot be summed themselves."""
    rates, hits, misses = {}, [], []
    for table in dict.fromkeys(column.rpartition("/")[0] for column in counts if column.startswith("table/")):
        if {f"{table}/rows_held", f"{table}/capacity"} <= counts.keys():
            rates[f"{table}/occupancy"] = counts[f"{table}/rows_held"] / counts[f"{table}/capacity"]
        if {f"{table}/cache_hits", f"{table}/cache_misses"} <= counts.keys():
            hits.append(counts[f"{table}/cache_hits"])
            misses.append(counts[f"{table}/cache_misses"])
            rates[f"{table}/hit_rate"] = hits[-1] / (hits[-1] + misses[-1])
    return rates | ({"cache_hit_rate": sum(hits) / sum(hits + misses)} if hits else {})


def _is_timed(rows: pd.DataFrame) -> pd.Series:
    return ~(rows["warmup"] | rows["traced"])


def _measured(steps: pd.DataFrame) -> list[str]:
    return [column for column in steps.columns if column not in INDEX_COLUMNS]


def _with_a_loss(steps: pd.DataFrame) -> pd.DataFrame:
    return steps.loc[steps["loss"].notna() | steps["loss_not_finite"], ["loss", "loss_not_finite"]]


def _mean_loss(rows: pd.DataFrame, groups: pd.Series) -> pd.Series:
    """Of those that were reported. One that went NaN has to show, and pandas would pass over it."""
    return rows["loss"].groupby(groups).mean().mask(rows["loss_not_finite"].groupby(groups).any())


def logged_metrics(spool: Spool) -> list[dict[str, Any]]:
    """A NaN model has no quality. Its NaN is kept only to replace an earlier figure, which would pass for its own."""
    entries, had_a_figure = spool.read_metrics(), set[str]()
    for entry in entries:
        metrics = entry["metrics"]
        had_a_figure |= {
            name for name in metrics if not (math.isnan(metrics[name]) and name.startswith(("val/", "test/")))
        }
        entry["metrics"] = {name: value for name, value in metrics.items() if name in had_a_figure}
    return entries


def complete_plan(artifacts: Path, rows: pd.DataFrame) -> dict[str, float]:
    """Adds each rank's peaks to `sharding_plan.json`, if the run has one. Returns the plan's figures as metrics."""
    path = artifacts / "sharding_plan.json"
    plan = json.loads(path.read_text()) if path.exists() else None
    if not isinstance(plan, dict) or not {"ranks", "imbalance"} <= plan.keys():
        return {}
    for planned in plan["ranks"]:
        peaks = rows[rows["rank"] == planned["rank"]].filter(_MEASURED).max().dropna()
        planned |= {_MEASURED[column]: round(peak, 3) for column, peak in peaks.items()}
    write_whole(path, json.dumps(plan, indent=2))
    largest = {f"plan/{name}": max(planned[name] for planned in plan["ranks"]) for name in plan["imbalance"]}
    return largest | {f"plan/{name.partition('_')[0]}_imbalance": value for name, value in plan["imbalance"].items()}


class SpooledSteps:
    def __init__(self, spool: Spool, earlier: pd.DataFrame | None = None) -> None:
        """Its steps are numbered on from those of the `earlier` rows."""
        self.rows = to_frame([]) if earlier is None else earlier
        self.first_step = int(self.rows["step"].max()) + 1 if len(self.rows) else 0
        self._spool = spool
        self._readers = [StepReader(spool.steps_file(rank)) for rank in range(spool.read_record().ranks)]

    @property
    def ranks(self) -> int:
        """How many have left rows."""
        return self.rows["rank"].nunique()

    @property
    def has_every_rank(self) -> bool:
        return self.ranks == len(self._readers)

    @property
    def damaged_ranks(self) -> list[int]:
        return [rank for rank, reader in enumerate(self._readers) if reader.damaged]

    def read_so_far(self) -> pd.DataFrame:
        """The steps that every rank has finished."""
        return self._add([row for reader in self._readers for row in reader.read_new()])

    def read_to_end(self) -> pd.DataFrame:
        """For a run that is over. One that was killed while it was traced has some rows only among the held ones."""
        self.read_so_far()
        held = (StepReader(self._spool.held_steps_file(rank)) for rank in range(len(self._readers)))
        return self._add([row for reader in held for row in reader.read_new()])

    def summarize(self, steps: pd.DataFrame) -> dict[str, float]:
        summary = summarize(steps, self.ranks, self._spool.read_record().peak_tflops)
        return summary | complete_plan(self._spool.artifacts, self.rows)

    def _add(self, rows: list[StepRow]) -> pd.DataFrame:
        new = to_frame([row for row in rows if row.get("end_time")])  # A power cut can leave zeros at a file's end.
        new["step"] += self.first_step
        self.rows = pd.concat([self.rows, new], ignore_index=True).drop_duplicates(["rank", "step"])
        return across_ranks(self.rows)
