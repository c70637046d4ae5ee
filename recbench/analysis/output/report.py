"""The report: one self-contained HTML page with no script, and its charts as SVG images.

No chart grows with the number of steps, and none loses a spike.
"""

import base64
import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from matplotlib import colors, rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from recbench.analysis.causes.cost import ADVICE, StepMatrix
from recbench.analysis.comparison import Comparison, Verdicts
from recbench.analysis.explanation import Explanation, breakdown
from recbench.analysis.output import formats, sections, tables
from recbench.analysis.runsets import RunSet
from recbench.analysis.studies import sparse_ratio_of
from recbench.columns import heading
from recbench.records import StudyTag
from recbench.tracking import ui
from recbench.tracking.runs import Run
from recbench.tracking.store import MlflowStore

_PALETTE = (
    "#475569",
    "#2563eb",
    "#ea580c",
    "#059669",
    "#9333ea",
    "#db2777",
    "#0891b2",
    "#ca8a04",
    "#65a30d",
    "#7c2d12",
)
_HEAT = colors.LinearSegmentedColormap.from_list("heat", ["#93c5fd", "#f1f5f9", "#fdba74", "#dc2626", "#7f1d1d"])
_MEMORY = ("gpu_alloc_gib", "gpu_reserved_gib", "rss_gib")
_WIDEST_RATIO = 4
_WIDTH = 11.0
_POINTS_IN_A_CHART = 20_000
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # A name may hold dollar signs.
    "text.usetex": False,
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "axes.edgecolor": "#cbd5e1",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "grid.color": "#e2e8f0",
    "grid.linewidth": 0.6,
    "path.simplify": False,
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], "#334155"),
    **dict.fromkeys(["xtick.color", "ytick.color"], "#cbd5e1"),
}


class Whisker(NamedTuple):
    """Places on the table's shared axis, in percent of its width."""

    low: float
    change: float
    high: float
    band_low: float
    unchanged: float
    band_high: float


def render(verdicts: Verdicts, explanations: dict[RunSet, Explanation]) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    charts = Charts(verdicts.run_sets, {each.candidate: each.baseline for each in verdicts.comparisons})
    phases = {run_set: parts for run_set in verdicts.run_sets if run_set.usable and (parts := breakdown(run_set))}
    about_traces = [problem for run_set in verdicts.run_sets for run in run_set.usable for problem in run.traces[1]]
    return templates.get_template("report.html.jinja").render(
        verdicts=verdicts,
        explanations=explanations,
        tables=tables,
        advice=ADVICE,
        sections=sections.all_sections(verdicts),
        heat_maps=sections.heat_maps(verdicts.run_sets),
        facts=_facts(verdicts),
        warnings=verdicts.warnings + about_traces,
        whiskers=_whiskers(verdicts.comparisons),
        charts=charts.draw(),
        colours=charts.colours,
        phases=phases,
        longest=max((sum(parts.values()) for parts in phases.values()), default=1),
    )


def publish(store: MlflowStore, verdicts: Verdicts, explanations: dict[RunSet, Explanation]) -> None:
    """Puts the report among the runs' artifacts, and the verdicts in the experiment's description."""
    ended = [run.id for run_set in verdicts.run_sets for run in run_set.runs if run.status != "RUNNING"]
    if ended:
        ui.publish(store, ended, render(verdicts, explanations), formats.summary_markdown(verdicts, explanations))


def _facts(verdicts: Verdicts) -> list[str]:
    runs = [run for run_set in verdicts.run_sets for run in run_set.runs]

    def values(tag: str) -> str:
        return " and ".join(dict.fromkeys(run.tags[tag] for run in runs if tag in run.tags))

    facts = [
        values("hardware.gpu") or values("hardware.cpu"),
        values(StudyTag.SIZE) and f"{values(StudyTag.SIZE)} size",
        values("versions.torch") and f"torch {values('versions.torch')}",
        f"{len(runs)} run{'s' * (len(runs) > 1)}",
        datetime.fromtimestamp(max(run.start_time for run in runs), UTC).strftime("%Y-%m-%d"),
    ]
    return list(filter(None, facts))


def _whiskers(comparisons: list[Comparison]) -> dict[RunSet, Whisker]:
    ratios = {}
    for each in comparisons:
        if (
            (estimate := each.main.estimate)
            and estimate.is_ratio
            and not (estimate.interval and each.main.too_few_runs)
        ):
            low, high = estimate.interval or (estimate.change, estimate.change)
            values = low, estimate.change, high, 1 - each.threshold, 1, 1 + each.threshold
            ratios[each.candidate] = [math.log(min(max(value, 1 / _WIDEST_RATIO), _WIDEST_RATIO)) for value in values]
    ends = [value for values in ratios.values() for value in values]
    least, most = min(ends, default=0) - 0.03, max(ends, default=0) + 0.03
    return {
        run_set: Whisker(*(round(100 * (value - least) / (most - least), 2) for value in values))
        for run_set, values in ratios.items()
    }


def keep_extremes(series: pd.Series, points: int) -> pd.Series:
    """The least and the largest value of each window, at their own steps."""
    series = series.dropna()
    if len(series) <= points:
        return series
    width = math.ceil(2 * len(series) / points)
    windows = np.pad(series.to_numpy(), (0, -len(series) % width), "edge").reshape(-1, width)
    starts = np.arange(len(windows)) * width
    return series.iloc[np.unique([starts + windows.argmin(axis=1), starts + windows.argmax(axis=1)])]


class Charts:
    def __init__(self, run_sets: list[RunSet], baselines: dict[RunSet, RunSet]) -> None:
        self.colours = {run_set: _PALETTE[at % len(_PALETTE)] for at, run_set in enumerate(run_sets)}
        self._runs = {
            run_set: runs for run_set in run_sets if (runs := [run for run in run_set.usable if len(run.timed_steps)])
        }
        self._baselines = {
            run_set: baselines[run_set] if baselines.get(run_set) in self._runs else run_set for run_set in self._runs
        }
        self._points = int(np.clip(_POINTS_IN_A_CHART // max(1, sum(map(len, self._runs.values()))), 100, 800))

    def draw(self) -> dict[str, str]:
        """Data URIs, by name."""
        if not self._runs:
            return {}
        with _styled():
            figures = {
                "timelines": self._timelines(),
                "distributions": self._distributions(),
                "memory": self._memory(),
                "heat_map": self._heat_map(),
                "sparse_ratio": self._sparse_ratio(),
            }
            return {name: _data_uri(figure) for name, figure in figures.items() if figure}

    def _timelines(self) -> Figure:
        columns = min(len(self._runs), 2 if len(self._runs) <= 4 else 3 if len(self._runs) <= 9 else 4)
        rows = math.ceil(len(self._runs) / columns)
        figure = _figure(1.75 * rows + 0.2, left=0.55, top=0.3, hspace=0.5, wspace=0.2)
        for at, (run_set, runs) in enumerate(self._runs.items(), start=1):
            axes = figure.add_subplot(rows, columns, at, title=_label(run_set.name, 90 // columns))
            for run in runs:
                points = keep_extremes(run.timed_steps["step_ms"], self._points)
                axes.plot(points, color=self.colours[run_set], linewidth=0.9, alpha=0.7, marker="." * (len(points) < 3))
            axes.axhline(self._times(self._baselines[run_set]).mean(), color="#94a3b8", linewidth=0.8, linestyle="--")
            _finish(axes)
        return figure

    def _distributions(self) -> Figure:
        figure = _figure(0.3 * len(self._runs) + 0.6, left=2.0, bottom=0.5)
        axes = figure.add_subplot(xscale="log", xlabel="Step, ms")
        for at, (run_set, runs) in enumerate(self._runs.items()):
            least, low, middle, high, tail, most = np.quantile(self._times(run_set), [0, 0.25, 0.5, 0.75, 0.99, 1])
            colour, means = self.colours[run_set], [run.timed_steps["step_ms"].mean() for run in runs]
            axes.hlines([at] * 3, [least, least, low], [most, tail, high], colour, linewidths=[0.5, 2, 10], alpha=0.55)
            axes.plot([middle, most], [at] * 2, "|", color=colour, markersize=11, markeredgewidth=1.6)
            axes.plot(means, [at] * len(means), "o", color=colour, markerfacecolor="white", markersize=4.5)
        axes.set_yticks(range(len(self._runs)), [_label(run_set.name, 26) for run_set in self._runs])
        axes.set_ylim(len(self._runs) - 0.5, -0.5)
        low, high = axes.get_xlim()
        if high < 3 * low:
            axes.set_xscale("linear")
        else:
            axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
            axes.xaxis.set_minor_locator(ticker.NullLocator())
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.grid(axis="x")
        return figure

    def _memory(self) -> Figure | None:
        columns = [name for name in _MEMORY if any(name in runs[0].steps for runs in self._runs.values())]
        figure = _figure(2.4, left=0.55, top=0.3, wspace=0.2)
        for at, column in enumerate(columns, start=1):
            axes = figure.add_subplot(1, len(columns), at, title=heading(column))
            for run_set, runs in reversed(self._runs.items()):
                if peaks := [run.timed_steps[column] for run in runs if column in run.steps]:
                    points = keep_extremes(max(peaks, key=pd.Series.max), self._points // 2)
                    axes.plot(points, color=self.colours[run_set], linewidth=1.2)
            _finish(axes)
        return figure if columns else None

    def _heat_map(self) -> Figure:
        own = {run_set: [_own_time(run) for run in runs] for run_set, runs in self._runs.items()}
        last = max(times.index[-1] for runs in own.values() for times in runs)
        width = math.ceil((last + 1) / 400)
        blocks = []
        for run_set, runs in own.items():
            usual = np.median(np.concatenate([times.to_numpy().ravel() for times in own[self._baselines[run_set]]]))
            windows = [times.groupby(times.index // width).max().reindex(range(last // width + 1)) for times in runs]
            blocks.append(np.hstack(windows).T / usual)
        edges = np.cumsum([0, *map(len, blocks)])

        figure = _figure(float(np.clip(0.12 * edges[-1], 0.25 * len(blocks) + 0.5, 9)) + 0.6, left=2.0, bottom=0.5)
        axes = figure.add_subplot(xlabel="Step")
        extent = (0, (last // width + 1) * width, edges[-1], 0)
        scale = colors.LogNorm(2**-0.5, 2**1.5)
        image = axes.imshow(np.vstack(blocks), _HEAT, scale, aspect="auto", interpolation="none", extent=extent)
        axes.set_xlim(min(times.index[0] for runs in own.values() for times in runs) // width * width)
        axes.hlines(edges[1:-1], *extent[:2], "white", linewidth=1.5)
        axes.set_yticks((edges[1:] + edges[:-1]) / 2, [_label(run_set.name, 26) for run_set in own])
        axes.spines[:].set_visible(False)
        bar = figure.colorbar(image, ticks=[0.75, 1, 1.5, 2, 2.8], format="{x:g}×", fraction=0.03, pad=0.015)
        bar.minorticks_off()
        bar.ax.spines[:].set_visible(False)
        return figure

    def _sparse_ratio(self) -> Figure | None:
        if not (ratio := sparse_ratio_of(list(self._runs))):
            return None
        figure = _figure(3.2, left=0.7, top=0.2, bottom=0.5)
        axes = figure.add_subplot(xscale="log", xlabel="Looked-up bytes a dense MFLOP", ylabel="Step, ms")
        across, times = [load.bytes_per_mflop for load in ratio.loads], [load.step_ms for load in ratio.loads]
        fine = np.geomspace(across[0], across[-1], 200)  # Straight between the loads on a linear axis, as the turn is.
        axes.plot(fine, np.interp(fine, across, times), color=_PALETTE[1], linewidth=1.4)
        axes.plot(across, times, "o", color=_PALETTE[1], markersize=4.5)
        for load, point in zip(ratio.loads, zip(across, times, strict=True), strict=True):
            axes.annotate(_label(load.name, 20), point, (0, 7), textcoords="offset points", ha="center")
        axes.axhline(times[0], color="#94a3b8", linewidth=0.8, linestyle="--")
        axes.set(xlim=(across[0] / 1.3, across[-1] * 1.3), ylim=(0, 1.2 * max(times)))
        axes.text(0.01, 0.97, "Dense-bound", transform=axes.transAxes, va="top", weight="bold")
        if turn := ratio.turn_bytes_per_mflop:
            axes.axvspan(turn, across[-1] * 1.3, color="#ffedd5", zorder=0)
            axes.text(0.99, 0.03, "Embedding-bound", transform=axes.transAxes, ha="right", weight="bold")
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_minor_locator(ticker.NullLocator())
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.grid(axis="y")
        return figure

    def _times(self, run_set: RunSet) -> np.ndarray:
        return np.concatenate([run.timed_steps["step_ms"] for run in self._runs[run_set]])


def _own_time(run: Run) -> pd.DataFrame:
    """Steps by ranks, less each rank's wait for the others. With it, all ranks' steps are equally long."""
    matrix = StepMatrix(run)
    waits = matrix["comm_wait_ms" if "comm_wait_ms" in matrix else "backward_ms"]
    return pd.DataFrame(matrix["step_ms"] - waits + waits.min(axis=1, keepdims=True), matrix.steps)


@contextmanager
def _styled() -> Iterator[None]:
    with rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text, with its own fonts.
        yield


def _figure(height: float, left: float, top: float = 0.1, bottom: float = 0.3, **spacing: float) -> Figure:
    """Margins are in inches. An automatic layout would draw everything twice."""
    figure = Figure((_WIDTH, height))
    figure.subplots_adjust(left / _WIDTH, bottom / height, 1 - 0.3 / _WIDTH, 1 - top / height, **spacing)
    return figure


def _finish(axes: Axes) -> None:
    axes.set_ylim(0, 1.1 * axes.dataLim.ymax if axes.dataLim.ymax > 0 else 1)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(4, integer=True))
    axes.yaxis.set_major_locator(ticker.MaxNLocator(3))
    axes.grid(axis="y")


def _label(name: str, most: int) -> str:
    name = "".join(character if character.isprintable() else " " for character in name)
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"


def _data_uri(figure: Figure) -> str:
    figure.savefig(svg := io.BytesIO(), format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"]))
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
