"""A history in words, as a chart of characters, as JSON, and as a page with no script."""

import shlex
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recbench import columns
from recbench.analysis.commits import short
from recbench.analysis.history import Change, History, Point, left_out_lines
from recbench.analysis.shifts import LEAST_VALUES
from recbench.records import StudyTag

_ROWS = 12
_MOST_LISTED = 5
_FEW_COMMITS = 30


class Finding(NamedTuple):
    title: str
    tone: str
    """`bad`, `good` or nothing."""
    lines: list[str]
    marks: tuple[int, int]
    """The first and the last point that it is about."""


def title(history: History) -> str:
    return f"{history.path}: {history.metric.label} over {_count(len(history.points), 'commit')}"


def facts(history: History) -> str:
    runs = [run for point in history.points for run in point.runs]
    tags, times = runs[-1].tags, [run.start_time for run in runs]
    days = " to ".join(dict.fromkeys(map(_day, (min(times), max(times)))))
    size = StudyTag.SIZE in tags and f"{tags[StudyTag.SIZE]} size"
    order = "in git's order" if history.in_git_order else "in the order of their first runs"
    parts = [tags.get("hardware.gpu") or tags.get("hardware.cpu"), size, _count(len(runs), "run"), days, order]
    return ", ".join(part for part in parts if part)


def summary(history: History) -> str:
    if not (fit := history.fit):
        pair = " ".join(shlex.quote(f"{history.path}@{short(history.points[at].commit)}") for at in (0, -1))
        advice = f" To set the last against the first: recbench compare {pair}" * (len(history.points) > 1)
        return f"It takes {LEAST_VALUES} commits to tell a change from noise.{advice}"
    steps = sum(change.shift.move.is_step for change in history.changes)
    counts = [
        _count(count, word) for count, word in ((steps, "change"), (len(history.changes) - steps, "drift")) if count
    ]
    noise = f"{fit.noise:.1%}" if fit.is_relative else _figure(history, fit.noise)
    words = f"{' and '.join(counts) or 'No change or drift was found'}. The noise is {noise}."
    if fit.correlation >= 0.5:
        words += " It lingers from one commit to the next, which can hide a change, or pass for one."
    elif len(history.points) < _FEW_COMMITS:
        words += " Among so few commits, only a change of several times that is found."
    return words


def findings(history: History) -> list[Finding]:
    return [(_step if change.shift.move.is_step else _drift)(history, change) for change in history.changes]


def asides(history: History) -> list[str]:
    lines, points = [], history.points
    if (fit := history.fit) and fit.outliers:
        last = len(points) - 1
        # Only later commits can show that a new level lasts.
        newest = [at for at in fit.outliers if set(range(at, last + 1)) <= set(fit.outliers)]
        earlier = [at for at in fit.outliers if at not in newest]

        def listed(places: list[int]) -> str:
            each = (f"{short(points[at].commit)} ({_size(history, fit.levels[at], points[at].value)})" for at in places)
            return _some(list(each))

        if newest:
            lines.append(f"The history ends far off its level, and it is too early to tell why: {listed(newest)}.")
        if earlier:
            lines.append(f"Far off, but not for long, and so not counted: {listed(earlier[::-1])}.")
    if lines_left_out := left_out_lines(history.left_out):
        lines += [f"Left out: {line}." for line in lines_left_out[: 2 * _MOST_LISTED]]
    if rest := history.left_out.most_common()[2 * _MOST_LISTED :]:
        lines.append(f"Left out: {sum(count for _, count in rest):,} more run(s), for reasons that --json lists.")
    return lines


def _step(history: History, change: Change) -> Finding:
    shift, points = change.shift, history.points
    before, after = (short(points[at].commit) for at in shift.move)
    lines = []
    if change.commits and change.commits > 1:
        lines.append(
            f"It may be any of the {change.commits:,} commits in {before}..{after}. Only the last is in the chart."
        )
    elif change.subject:
        lines.append(f'Its subject is "{change.subject}".')
    if shift.places[0] != shift.places[1]:
        span = f"{short(points[shift.places[0] - 1].commit)}..{short(points[shift.places[1]].commit)}"
        count = shift.places[1] - shift.places[0] + 1
        lines.append(f"Given the noise, it could be at any of the {count:,} measured commits in {span}.")
    if not shift.is_clear:
        lines.append("A drift over the commits around it fits about as well.")
    heading = f"{_moved(history, change)} at {after}"
    return Finding(
        heading, _tone(history, change), [_levels(history, change), *lines, *_others(change)], shift.move[1:] * 2
    )


def _drift(history: History, change: Change) -> Finding:
    shift = change.shift
    first, last = (short(history.points[at].commit) for at in shift.move)
    lines = [
        _levels(history, change),
        f"It is spread over about {shift.move.end - shift.move.start:,} measured commits.",
    ]
    if not shift.is_clear:
        lines.append("One sudden change among them fits about as well.")
    heading = f"{_moved(history, change)} in a drift from {first} to {last}"
    return Finding(heading, _tone(history, change), lines + _others(change), shift.move)


def _tone(history: History, change: Change) -> str:
    if not history.has_direction:
        return ""
    return "good" if (change.shift.after > change.shift.before) == history.metric.more_is_better else "bad"


def _verdict(history: History, change: Change) -> str:
    if tone := _tone(history, change):
        return history.metric.words[tone == "good"]
    return "higher" if change.shift.after > change.shift.before else "lower"


def _moved(history: History, change: Change) -> str:
    return f"{_size(history, change.shift.before, change.shift.after)}, {_verdict(history, change)},"


def _levels(history: History, change: Change) -> str:
    shift = change.shift
    low, high = (_size(history, shift.before, end) for end in shift.interval)
    return f"From {_figure(history, shift.before)} to {_figure(history, shift.after)} (95% interval {low} to {high})."


def _others(change: Change) -> list[str]:
    each = [f"{key} ({before} to {after})" for _, key, before, after in change.differences]
    return [f"These changed too: {_some(each)}."] * bool(each) + change.doubts


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _some(items: list[str]) -> str:
    return ", ".join(items[:_MOST_LISTED]) + f" and {len(items) - _MOST_LISTED} more" * (len(items) > _MOST_LISTED)


def _size(history: History, before: float, after: float) -> str:
    if history.fit and history.fit.is_relative:
        return f"{after / before - 1:+.1%}"
    return "+" * (after > before) + _figure(history, after - before)


def _figure(history: History, value: float) -> str:
    return f"{_number(value)} {_unit(history)}".strip()


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:z.4g}"


def _unit(history: History) -> str:
    return columns.column(columns.split_statistic(history.metric.name)[0]).unit


def _day(time: float) -> str:
    return f"{datetime.fromtimestamp(time).astimezone():%Y-%m-%d}"


def _range(history: History) -> tuple[float, float]:
    """For the charts. An outlier is drawn at the edge, so that it does not flatten the rest."""
    values = np.array([point.value for point in history.points])
    if fit := history.fit:
        values = np.r_[np.delete(values, fit.outliers), fit.levels]
    low, high = float(values.min()), float(values.max())
    room = max(0.02 * max(abs(low), abs(high)) - (high - low), 0) / 2 if low or high else 1
    return low - room, high + room


def text_chart(history: History, width: int) -> list[str]:
    """A dot for each commit, a line for the level, and below them the number of each finding."""
    (low, high), count = _range(history), len(history.points)
    labels = {
        row: _number(high - (high - low) * row / (_ROWS - 1)) for row in (0, _ROWS // 3, 2 * _ROWS // 3, _ROWS - 1)
    }
    margin = max(map(len, labels.values()))
    across = max(min(width - margin - 2, 6 * count), 16)
    places = np.linspace(0, across - 1, count).round().astype(int)
    grid = np.full((_ROWS, across), " ")

    def row_of(value: float) -> int:
        return round((high - value) / (high - low) * (_ROWS - 1))

    for column, at in enumerate(np.linspace(0, count - 1, across).round().astype(int)) if history.fit else ():
        grid[row_of(history.fit.levels[at]), column] = "─"  # type: ignore[union-attr]
    for place, point in zip(places, history.points, strict=True):
        if not 0 <= (row := row_of(point.value)) < _ROWS:
            grid[0 if row < 0 else -1, place] = "^" if row < 0 else "v"
        elif grid[row, place] == " " or (grid[row, place] == "─" and across > count):  # Or dots would hide it.
            grid[row, place] = "•"

    marks = [" "] * (across + 3)
    numbered = list(enumerate(findings(history), start=1))
    for _, finding in numbered:
        first, last = places[list(finding.marks)]
        marks[first:last] = "~" * (last - first)
    for number, finding in numbered:
        first = places[finding.marks[0]]
        marks[first : first + len(str(number))] = str(number)
    first, last = (short(history.points[at].commit) for at in (0, -1))
    lines = [
        f"{labels.get(row, ''):>{margin}} {'┤' if row in labels else '│'}{''.join(grid[row])}" for row in range(_ROWS)
    ]
    lines.append(f"{_unit(history):>{margin}} └{'─' * across}")
    below = ["".join(marks)] * bool(numbered) + [first + last.rjust(across - len(first)) * (count > 1)]
    return [line.rstrip() for line in lines + [" " * (margin + 2) + line for line in below]]


def as_json(history: History) -> dict[str, Any]:
    points, fit = history.points, history.fit

    def of_point(at: int, point: Point) -> dict[str, Any]:
        return {
            "commit": point.commit,
            "time": datetime.fromtimestamp(point.time, UTC).isoformat(timespec="seconds"),
            "value": point.value,
            "level": fit and fit.levels[at],
            "outlier": bool(fit and at in fit.outliers),
            "runs": [run.id for run in point.runs],
        }

    def of_change(change: Change) -> dict[str, Any]:
        shift = change.shift
        before, after = (points[at].commit for at in shift.move)
        earliest, latest = (points[at].commit for at in shift.places)
        place = {"commit": after, "previous": before, "earliest": earliest, "latest": latest, "subject": change.subject}
        return (place if shift.move.is_step else {"from": before, "to": after}) | {
            "ratio": change.ratio,
            "interval": change.ratio and [end / shift.before for end in shift.interval],
            "before": shift.before,
            "after": shift.after,
            "verdict": _verdict(history, change),
            "commits": change.commits,
            "kind_is_clear": shift.is_clear,
            "differences": [{"key": key, "before": old, "after": new} for _, key, old, new in change.differences],
            "warnings": change.doubts,
        }

    return {
        "name": history.path,
        "metric": history.metric.name,
        "order": "git" if history.in_git_order else "time",
        "judged": fit is not None,
        "noise": fit and fit.noise,
        "points": [of_point(*each) for each in enumerate(points)],
        "changes": [of_change(change) for change in history.changes if change.shift.move.is_step],
        "drifts": [of_change(change) for change in history.changes if not change.shift.move.is_step],
        "left_out": [{"reason": reason, "runs": count} for reason, count in history.left_out.most_common()],
        "warnings": history.warnings,
    }


def page(history: History) -> str:
    """Its chart is placed in percent, so that it fills any width and its text keeps its size."""
    from jinja2 import Environment, FileSystemLoader, StrictUndefined
    from matplotlib.ticker import MaxNLocator  # Slow to import.

    low, high = _range(history)
    low, high = low - 0.06 * (high - low), high + 0.06 * (high - low)
    ticks = [tick for tick in MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low, high) if low <= tick <= high]
    loader = FileSystemLoader(Path(__file__).parent)
    template = Environment(loader=loader, autoescape=True, undefined=StrictUndefined).get_template("history.html.jinja")
    return template.render(
        history=history,
        title=title(history),
        facts=facts(history),
        summary=summary(history),
        findings=findings(history),
        asides=asides(history),
        unit=_unit(history),
        ticks={_number(tick): tick for tick in ticks},
        x=lambda at: f"{100 * (at + 0.5) / len(history.points):.2f}%",
        y=lambda value: f"{100 * np.clip((high - value) / (high - low), 0, 1):.2f}%",
        bends=sorted({0, len(history.points) - 1, *(at for change in history.changes for at in change.shift.move)}),
        short=short,
        day=_day,
        number=_number,
    )
