"""From every rank's raw rows to one series for each column, and to a run's summary."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from recbench.records import EVENT_COLUMNS, INDEX_COLUMNS, StepRow

STEPS_LOGGED_SINGLY = 2000
_WINDOWS_PER_DOUBLING = 250
_IMBALANCES = ("imbalance_before", "imbalance_after")


def to_frame(rows: list[StepRow]) -> pd.DataFrame:
    columns = dict.fromkeys([*INDEX_COLUMNS, *(column for row in rows for column in row)])
    frame = pd.DataFrame(rows, columns=list(columns), dtype=float)
    return with_index_types(frame)


def with_index_types(rows: pd.DataFrame) -> pd.DataFrame:
    """Only a profiled run's rows say whether they were traced."""
    flags = {flag: rows[flag].eq(True) if flag in rows else False for flag in ("warmup", "traced")}
    return rows.assign(**flags).astype({"rank": "int32", "step": "int64"})


def timed(rows: pd.DataFrame) -> pd.DataFrame:
    """Those that summaries and verdicts use."""
    return rows[~(rows["warmup"] | rows["traced"])]


def across_ranks(rows: pd.DataFrame) -> pd.DataFrame:
    """A row for each step that every rank finished: the worst time, memory and rate, the mean loss, the summed rest."""
    if rows["rank"].nunique() == 1:  # A tenth of the time.
        alone = dict(rows.drop(columns="rank").set_index("step").sort_index().items())
        return pd.DataFrame(alone | _table_rates(alone))
    by_step = rows.groupby("step")
    combined = {}
    for column in rows.columns.drop(["rank", "step"]):
        if column == "loss":
            combined[column] = _mean_keeping_nan(rows[column], rows["step"])
        elif column.endswith(("_ms", "_gib")) or column in (*EVENT_COLUMNS, *INDEX_COLUMNS, *_IMBALANCES):
            combined[column] = by_step[column].max()
        elif column.endswith(("bw_gb_per_s", "hidden_share")):
            combined[column] = by_step[column].min()
        else:
            combined[column] = by_step[column].sum(min_count=1)
    return pd.DataFrame(combined | _table_rates(combined))[by_step.size() == rows["rank"].nunique()]


def summarize(steps: pd.DataFrame, ranks: int, peak_tflops: float | None) -> dict[str, float]:
    """Statistics of the steps after warm-up. Traced steps give only `gpu_busy_ms`."""
    every, steps = steps, timed(steps)
    summary: dict[str, float] = {}
    for column in _measured(steps):
        values = (every if column == "gpu_busy_ms" else steps)[column].dropna()
        if len(values) and column != "loss":
            p50, p90 = values.quantile([0.5, 0.9])
            statistics = {"mean": values.mean(), "p50": p50, "p90": p90, "max": values.max()}
            summary |= {f"{column}.{name}": value for name, value in statistics.items()}

    rates = {
        "samples": ("samples_per_s", 1),
        "tokens": ("tokens_per_s", 1),
        "flops": ("tflops", 1e12 * ranks),
    }
    for column, (name, unit) in rates.items():
        if f"{column}.mean" in summary and "step_ms.mean" in summary:
            summary[name] = steps[column].sum() / unit / (steps["step_ms"].sum() / 1000)
    if peak_tflops and "tflops" in summary:
        summary["mfu"] = summary["tflops"] / peak_tflops
    # MLflow's run list shows every digit.
    return {name: float(f"{value:.5g}") for name, value in summary.items()}


def window_start(step: np.ndarray) -> np.ndarray:
    """The first step of each step's window. Windows do not depend on how long the run will be."""
    doublings = np.floor(np.log2(np.maximum(step / STEPS_LOGGED_SINGLY, 1))).astype(np.int64)
    width = np.where(step < STEPS_LOGGED_SINGLY, 1, STEPS_LOGGED_SINGLY // _WINDOWS_PER_DOUBLING * 2**doublings)
    return step - step % width


def series_points(steps: pd.DataFrame) -> Iterator[tuple[str, float, float, int]]:
    """(key, value, time, step) for each window: its largest value at the step where it fell, and its mean loss."""
    window = pd.Series(window_start(steps.index.to_numpy()), index=steps.index)
    for column in _measured(steps):
        if column == "loss":
            key, at = "train/loss", window.drop_duplicates(keep="last").index
            values = _mean_keeping_nan(steps[column], window)
        else:
            key, at = f"step/{column}", steps[column].dropna().groupby(window).idxmax()
            values = steps[column].loc[at]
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


def _measured(steps: pd.DataFrame) -> list[str]:
    return [column for column in steps.columns if column not in INDEX_COLUMNS]


def _mean_keeping_nan(values: pd.Series, groups: pd.Series) -> pd.Series:
    """A loss that went NaN has to show, and pandas would pass over it."""
    return values.groupby(groups).mean().mask(values.isna().groupby(groups).any())
