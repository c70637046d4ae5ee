"""The report's charts, as SVG images. None grows with the number of steps, and none loses a spike."""

import base64
import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pandas as pd
from matplotlib import colors, rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from recbench.analysis.causes.cost import StepMatrix
from recbench.analysis.runsets import RunSet
from recbench.analysis.sparse_ratio import sparse_ratio_of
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
_MEMORY = {"gpu_alloc_gib": "GPU allocated", "gpu_reserved_gib": "GPU reserved", "rss_gib": "Host memory"}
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
    def __init__(self, groups: list[RunSet], baselines: dict[RunSet, RunSet]) -> None:
        self.colours = {group: _PALETTE[at % len(_PALETTE)] for at, group in enumerate(groups)}
        self._runs = {
            group: runs for group in groups if (runs := [run for run in group.ranked if len(run.timed_steps)])
        }
        self._baselines = {
            group: baselines[group] if baselines.get(group) in self._runs else group for group in self._runs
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
        for at, (group, runs) in enumerate(self._runs.items(), start=1):
            axes = figure.add_subplot(rows, columns, at, title=_label(group.name, 90 // columns))
            for run in runs:
                points = keep_extremes(run.timed_steps["step_ms"], self._points)
                axes.plot(points, color=self.colours[group], linewidth=0.9, alpha=0.7, marker="." * (len(points) < 3))
            axes.axhline(self._times(self._baselines[group]).mean(), color="#94a3b8", linewidth=0.8, linestyle="--")
            _finish(axes)
        return figure

    def _distributions(self) -> Figure:
        figure = _figure(0.3 * len(self._runs) + 0.6, left=2.0, bottom=0.5)
        axes = figure.add_subplot(xscale="log", xlabel="Step, ms")
        for at, (group, runs) in enumerate(self._runs.items()):
            least, low, middle, high, tail, most = np.quantile(self._times(group), [0, 0.25, 0.5, 0.75, 0.99, 1])
            colour, means = self.colours[group], [run.timed_steps["step_ms"].mean() for run in runs]
            axes.hlines([at] * 3, [least, least, low], [most, tail, high], colour, linewidths=[0.5, 2, 10], alpha=0.55)
            axes.plot([middle, most], [at] * 2, "|", color=colour, markersize=11, markeredgewidth=1.6)
            axes.plot(means, [at] * len(means), "o", color=colour, markerfacecolor="white", markersize=4.5)
        axes.set_yticks(range(len(self._runs)), [_label(group.name, 26) for group in self._runs])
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
            axes = figure.add_subplot(1, len(columns), at, title=f"{_MEMORY[column]}, GiB")
            for group, runs in reversed(self._runs.items()):
                if peaks := [run.timed_steps[column] for run in runs if column in run.steps]:
                    points = keep_extremes(max(peaks, key=pd.Series.max), self._points // 2)
                    axes.plot(points, color=self.colours[group], linewidth=1.2)
            _finish(axes)
        return figure if columns else None

    def _heat_map(self) -> Figure:
        own = {group: [_own_time(run) for run in runs] for group, runs in self._runs.items()}
        last = max(times.index[-1] for runs in own.values() for times in runs)
        width = math.ceil((last + 1) / 400)
        blocks = []
        for group, runs in own.items():
            usual = np.median(np.concatenate([times.to_numpy().ravel() for times in own[self._baselines[group]]]))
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
        axes.set_yticks((edges[1:] + edges[:-1]) / 2, [_label(group.name, 26) for group in own])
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

    def _times(self, group: RunSet) -> np.ndarray:
        return np.concatenate([run.timed_steps["step_ms"] for run in self._runs[group]])


def _own_time(run: Run) -> pd.DataFrame:
    """Steps by ranks, less each rank's wait for the others. With it, all ranks' steps are equally long."""
    grid = StepMatrix(run)
    waits = grid["comm_wait_ms" if "comm_wait_ms" in grid else "backward_ms"]
    return pd.DataFrame(grid["step_ms"] - waits + waits.min(axis=1, keepdims=True), grid.steps)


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
