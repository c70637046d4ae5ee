"""The report's charts, as SVG images.

No chart grows with the number of steps, and none loses a spike. An image's text shrinks with it, so a chart is either
a set of small panels, which the page arranges, or is drawn in two widths.
"""

import base64
import io
import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colors, rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from recbench.analysis.causes.cost import StepMatrix
from recbench.analysis.comparison import Verdicts
from recbench.analysis.runsets import RunSet
from recbench.analysis.studies import SparseRatio, sparse_ratio_of
from recbench.analysis.tradeoff import Tradeoff
from recbench.columns import heading
from recbench.tracking.runs import Run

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
_HEAT_SCALE = colors.LogNorm(2**-0.5, 2**1.5)
_MARKERS = {"best": ("*", 14), "tied": ("D", 6.5)}
_FARTHEST_LIMIT = 3
"""Times the most memory. One beyond that would squeeze the points into a corner."""
_MEMORY = ("gpu_alloc_gib", "gpu_reserved_gib", "rss_gib")
_WIDE, _NARROW = 8.0, 3.9
"""In inches. At these, text stays legible from MLflow's pane to a whole window, and on a phone or in a panel."""
_LETTER, _LINE = 0.076, 0.16
"""The inches that a label takes, in a wide font."""
_MOST_LINES = 6
_GREY, _LIMIT = "#94a3b8", "#b91c1c"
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


class Picture(NamedTuple):
    """Data URIs."""

    wide: str
    narrow: str


class Panel(NamedTuple):
    title: str
    image: str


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
    def __init__(self, verdicts: Verdicts) -> None:
        run_sets, baselines = verdicts.run_sets, {each.candidate: each.baseline for each in verdicts.comparisons}
        self.colours = {run_set: _PALETTE[at % len(_PALETTE)] for at, run_set in enumerate(run_sets)}
        self._runs = {
            run_set: runs for run_set in run_sets if (runs := [run for run in run_set.usable if len(run.timed_steps)])
        }
        self._baselines = {
            run_set: baselines[run_set] if baselines.get(run_set) in self._runs else run_set for run_set in self._runs
        }
        self._points = int(np.clip(_POINTS_IN_A_CHART // max(1, sum(map(len, self._runs.values()))), 100, 800))

    def panels(self) -> dict[str, list[Panel]]:
        """By the chart's name."""
        memory = [name for name in _MEMORY if any(_has(runs[0], name) for runs in self._runs.values())]
        with _styled():
            found = {
                "timelines": [Panel(each.name, _data_uri(self._timeline(each))) for each in self._runs],
                "memory": [Panel(heading(column), _data_uri(self._memory(column))) for column in memory],
            }
        return {name: panels for name, panels in found.items() if panels}

    def pictures(self, tradeoff: Tradeoff | None) -> dict[str, Picture]:
        """By the chart's name."""
        drawings: dict[str, Callable[[float], Figure]] = {}
        if self._runs:
            drawings |= {"distributions": self._distributions, "heat_map": self._heat_map()}
        if ratio := sparse_ratio_of(list(self._runs)):
            drawings["sparse_ratio"] = lambda width: _sparse_ratio(ratio, width)
        if tradeoff:
            drawings["tradeoff"] = lambda width: self._tradeoff(tradeoff, width)
        with _styled():
            return {name: Picture(_data_uri(draw(_WIDE)), _data_uri(draw(_NARROW))) for name, draw in drawings.items()}

    def _timeline(self, run_set: RunSet) -> Figure:
        figure, axes = _figure(_NARROW, 1.6)
        for run in self._runs[run_set]:
            points = keep_extremes(run.timed_steps["step_ms"], self._points)
            axes.plot(points, color=self.colours[run_set], linewidth=0.9, alpha=0.7, marker="." * (len(points) < 3))
        axes.axhline(self._times(self._baselines[run_set]).mean(), color=_GREY, linewidth=0.8, linestyle="--")
        _finish(axes)
        return figure

    def _memory(self, column: str) -> Figure:
        figure, axes = _figure(_NARROW, 2.2)
        for run_set, runs in reversed(self._runs.items()):
            if peaks := [run.timed_steps[column] for run in runs if _has(run, column)]:
                points = keep_extremes(max(peaks, key=pd.Series.max), self._points // 2)
                axes.plot(points, color=self.colours[run_set], linewidth=1.2)
        _finish(axes)
        return figure

    def _distributions(self, width: float) -> Figure:
        labels, left, row = self._row_labels(width)
        figure, axes = _figure(width, row * len(labels) + 0.6, left, bottom=0.5)
        axes.set(xscale="log", xlabel="Step, ms")
        for at, (run_set, runs) in enumerate(self._runs.items()):
            least, low, middle, high, tail, most = np.quantile(self._times(run_set), [0, 0.25, 0.5, 0.75, 0.99, 1])
            colour, means = self.colours[run_set], [run.timed_steps["step_ms"].mean() for run in runs]
            axes.hlines([at] * 3, [least, least, low], [most, tail, high], colour, linewidths=[0.5, 2, 10], alpha=0.55)
            axes.plot([middle, most], [at] * 2, "|", color=colour, markersize=11, markeredgewidth=1.6)
            axes.plot(means, [at] * len(means), "o", color=colour, markerfacecolor="white", markersize=4.5)
        axes.set_yticks(range(len(labels)), labels)
        axes.set_ylim(len(labels) - 0.5, -0.5)
        low, high = axes.get_xlim()
        if high < 3 * low:
            axes.set_xscale("linear")
            _ticks_across(axes)
        else:
            _log_ticks_across(axes)
        axes.grid(axis="x")
        return figure

    def _heat_map(self) -> Callable[[float], Figure]:
        """What draws it, so that its cells are worked out once."""
        own = {run_set: [_own_time(run) for run in runs] for run_set, runs in self._runs.items()}
        first = min(times.index[0] for runs in own.values() for times in runs)
        last = max(times.index[-1] for runs in own.values() for times in runs)
        steps = math.ceil((last + 1) / 300)  # To a cell, of which a phone still has a pixel for each.
        blocks = []
        for run_set, runs in own.items():
            usual = np.median(np.concatenate([times.to_numpy().ravel() for times in own[self._baselines[run_set]]]))
            windows = [times.groupby(times.index // steps).max().reindex(range(last // steps + 1)) for times in runs]
            blocks.append(np.hstack(windows).T / usual)
        end = (last // steps + 1) * steps

        def draw(width: float) -> Figure:
            labels, left, row = self._row_labels(width)
            # Each variant is as high as the others, so that its name has room beside it.
            row = max(row, min(0.1 * max(map(len, blocks)), 8 / len(blocks)))
            figure, axes = _figure(width, height := row * len(blocks) + 1, left, top=0.5, bottom=0.5)
            for at, block in enumerate(blocks):
                extent = (0, end, at + 0.96, at + 0.04)
                image = axes.imshow(block, _HEAT, _HEAT_SCALE, aspect="auto", interpolation="none", extent=extent)
            axes.set(xlabel="Step", xlim=(first // steps * steps, end), ylim=(len(blocks), 0))
            axes.set_yticks(np.arange(len(blocks)) + 0.5, labels)
            axes.spines[:].set_visible(False)
            _ticks_across(axes, integer=True)
            place = figure.add_axes((1 - 2.4 / width, 1 - 0.16 / height, 2.1 / width, 0.1 / height))
            bar = figure.colorbar(image, place, orientation="horizontal", ticks=[0.75, 1, 1.5, 2, 2.8], format="{x:g}×")
            bar.minorticks_off()
            bar.ax.spines[:].set_visible(False)
            return figure

        return draw

    def _tradeoff(self, tradeoff: Tradeoff, width: float) -> Figure:
        figure, axes = _figure(width, 3.4, top=0.3, bottom=0.5)
        axes.set(title=tradeoff.rate_label, xlabel=tradeoff.memory_label)
        most = max(point.memory for point in tradeoff.points)
        axes.set_xlim(0, 1.15 * max(most, min(tradeoff.limit or 0, _FARTHEST_LIMIT * most)))
        axes.set_ylim(0, 1.15 * max(max(point.rates) for point in tradeoff.points))
        if frontier := tradeoff.frontier:
            corners = [point.memory for point in frontier], [point.rate for point in frontier]
            axes.step(*corners, where="post", color=_GREY, linewidth=0.9)
        for point in reversed(tradeoff.points):
            colour, (marker, size) = self.colours[point.run_set], _MARKERS.get(point.state, ("o", 6))
            fill = "white" if point.state in ("outside", "unranked") else colour
            axes.vlines(point.memory, min(point.rates), max(point.rates), colour, linewidth=1)
            axes.plot(point.memory, point.rate, marker, color=colour, markerfacecolor=fill, markersize=size)
        if tradeoff.limit is not None and 0 < tradeoff.limit < (end := axes.get_xlim()[1]):
            axes.axvspan(tradeoff.limit, end, color="#fef2f2", zorder=0)
            axes.axvline(tradeoff.limit, color=_LIMIT, linewidth=1, linestyle="--")
            place, words = (tradeoff.limit, 0), f"Limit, {tradeoff.limit:,g} GiB"
            way = 1 if tradeoff.limit < end / 2 else -1
            side = "left" if way > 0 else "right"
            axes.annotate(words, place, (4 * way, 5), textcoords="offset points", ha=side, color=_LIMIT)
        _ticks_across(axes)
        _ticks_up(axes, 5)
        named = [
            (f"#{place}" if tradeoff.is_numbered else point.label, point.memory, point.rate)
            for place, point in enumerate(tradeoff.points, start=1)
        ]
        _name_points(axes, named, tradeoff.limit)
        return figure

    def _row_labels(self, width: float) -> tuple[list[str], float, float]:
        """The variants' names, the margin that they need, and a row's height."""
        letters = 28 if width == _WIDE else 16
        lines = [_wrap(each.name, letters, _MOST_LINES) for each in self._runs]
        left = _LETTER * max(len(line) for own in lines for line in own) + 0.25
        return ["\n".join(own) for own in lines], left, _LINE * max(map(len, lines)) + 0.14

    def _times(self, run_set: RunSet) -> np.ndarray:
        return np.concatenate([run.timed_steps["step_ms"] for run in self._runs[run_set]])


def _sparse_ratio(ratio: SparseRatio, width: float) -> Figure:
    figure, axes = _figure(width, 3.2, top=0.3, bottom=0.5)
    axes.set(xscale="log", xlabel="Looked-up bytes a dense MFLOP", title="Step, ms")
    across, times = [load.bytes_per_mflop for load in ratio.loads], [load.step_ms for load in ratio.loads]
    fine = np.geomspace(across[0], across[-1], 200)  # Straight between the loads on a linear axis, as the turn is.
    axes.plot(fine, np.interp(fine, across, times), color=_PALETTE[1], linewidth=1.4)
    axes.plot(across, times, "o", color=_PALETTE[1], markersize=4.5)
    axes.axhline(times[0], color=_GREY, linewidth=0.8, linestyle="--")
    axes.set(xlim=(across[0] / 1.3, across[-1] * 1.3), ylim=(0, 1.2 * max(times)))
    axes.text(0.01, 0.97, "Dense-bound", transform=axes.transAxes, va="top", weight="bold")
    if turn := ratio.turn_bytes_per_mflop:
        axes.axvspan(turn, across[-1] * 1.3, color="#ffedd5", zorder=0)
        axes.text(0.99, 0.03, "Embedding-bound", transform=axes.transAxes, ha="right", weight="bold")
    _log_ticks_across(axes)
    _ticks_up(axes, 5)
    _name_points(axes, [(load.name, load.bytes_per_mflop, load.step_ms) for load in ratio.loads])
    return figure


def _name_points(axes: Axes, points: list[tuple[str, float, float]], line: float | None = None) -> None:
    """In their order, each where it covers no point, no other name and not the vertical `line`, if it has the room."""
    to_inches = axes.transData + axes.figure.dpi_scale_trans.inverted()
    frame = axes.bbox.transformed(axes.figure.dpi_scale_trans.inverted())
    places = to_inches.transform([point[1:] for point in points])
    taken = [Bbox.from_bounds(x - 0.04, y - 0.04, 0.08, 0.08) for x, y in places]
    if line is not None:
        taken.append(Bbox.from_bounds(to_inches.transform((line, 0))[0], frame.y0, 0.01, frame.height))
    for (name, *point), (x, y) in zip(points, places, strict=True):
        length, gap = _LETTER * len(name := _wrap(name, 32, 1)[0]) + 0.08, 0.11
        starts = {"center": -length / 2, "left": gap, "right": -gap - length}
        sides = [("center", gap), ("left", -_LINE / 2), ("right", -_LINE / 2), ("center", -gap - _LINE)]
        for align, rise in [*sides, *((align, rise) for rise in (0.03, -0.03 - _LINE) for align in ("left", "right"))]:
            box = Bbox.from_bounds(x + starts[align], y + rise, length, _LINE)
            if frame.x0 <= box.x0 and box.x1 <= frame.x1 + 0.2 and box.y0 >= frame.y0 and not box.count_overlaps(taken):
                offset = 72 * {"center": 0, "left": gap, "right": -gap}[align], 72 * (rise + _LINE / 2)
                axes.annotate(name, (point[0], point[1]), offset, textcoords="offset points", ha=align, va="center")
                taken.append(box)
                break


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


def _figure(
    width: float, height: float, left: float = 0.5, top: float = 0.1, bottom: float = 0.3
) -> tuple[Figure, Axes]:
    """Margins are in inches. An automatic layout would draw everything twice."""
    figure = Figure((width, height))
    figure.subplots_adjust(left / width, bottom / height, 1 - 0.3 / width, 1 - top / height)
    return figure, figure.add_subplot()


def _has(run: Run, column: str) -> bool:
    return column in run.steps and run.timed_steps[column].notna().any()


def _finish(axes: Axes) -> None:
    axes.set_ylim(0, 1.1 * axes.dataLim.ymax if axes.dataLim.ymax > 0 else 1)
    _ticks_across(axes, integer=True)
    _ticks_up(axes, 4)


def _ticks_up(axes: Axes, count: int) -> None:
    """With a margin that fits them, as a number that has lost its first digit is another number."""
    axes.yaxis.set_major_locator(locator := ticker.MaxNLocator(count, steps=[1, 2, 2.5, 5, 10]))
    axes.yaxis.set_major_formatter(_tick)
    letters = max(len(_tick(value)) for value in locator())
    axes.figure.subplots_adjust(left=max(0.5, 0.08 * letters + 0.15) * axes.figure.dpi / axes.figure.bbox.width)
    axes.grid(axis="y")


def _ticks_across(axes: Axes, integer: bool = False) -> None:
    count = max(2, min(8, int(_inches_across(axes) / 0.75)))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(count, steps=[1, 2, 5, 10], integer=integer))
    axes.xaxis.set_major_formatter(_tick)


def _log_ticks_across(axes: Axes) -> None:
    low, high = axes.get_xlim()
    inches_a_decade = _inches_across(axes) / math.log10(high / low)
    subs = (1, 2, 5) if inches_a_decade > 1.5 else (1, 3) if inches_a_decade > 0.9 else (1,)
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=subs, numticks=max(4, int(2.5 * _inches_across(axes)))))
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.xaxis.set_major_formatter(_tick)


def _inches_across(axes: Axes) -> float:
    return axes.bbox.width / axes.figure.dpi


def _tick(value: float, _: float = 0) -> str:
    return f"{value / 1e6:,g}M" if value >= 1e6 else f"{value / 1e3:g}k" if value >= 1e4 else f"{value:,g}"


def _wrap(name: str, letters: int, most_lines: int) -> list[str]:
    """It breaks and cuts a name only between words and numbers, as a part of a number would read as another."""
    name, lines = "".join(character if character.isprintable() else " " for character in name), [""]
    for word in re.findall(rf"[\d.]{{1,{letters}}}[^\w]?|[^\W\d_]{{1,{letters - 1}}}[\W_]?|.", name):
        if lines[-1] and len(lines[-1] + word) > letters:
            lines.append("")
        lines[-1] += word
    return lines if len(lines) <= most_lines else [*lines[: most_lines - 1], f"{lines[most_lines - 1]}…"]


def _data_uri(figure: Figure) -> str:
    figure.savefig(svg := io.BytesIO(), format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"]))
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
