"""The tables that only some studies have: the best variant, a ladder, skips, a rising load of lookups, benchmarks."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from recbench.analysis import studies
from recbench.analysis.best import Best, Standing
from recbench.analysis.comparison import Verdicts
from recbench.analysis.output import tables
from recbench.analysis.output.tables import ABSENT, Cell, Table, number
from recbench.analysis.runsets import RunSet
from recbench.analysis.splits import TRANSFERS, transfer_ms
from recbench.analysis.statistics import CONFIDENCE
from recbench.analysis.studies import PASSES, Point, Rung, SparseRatio, Sweep
from recbench.columns import column, formatted, heading

_AXES = {"batch": "Batch", "length": "Length", "heads": "Heads", "head_dim": "Head dim"}
_COLLECTIVE_RATES = ("latency_ms", "algbw_gb_per_s", "busbw_gb_per_s")
_OVERLAP_TIMES = ("comm_alone_ms", "compute_alone_ms", "together_ms")
_RATIO_OF_FULL_COLOUR = 1.5


class Section(NamedTuple):
    title: str
    table: Table
    note: str
    kind: str = "benchmark"
    """Tells the report what to draw with it."""
    run_set: RunSet | None = None
    """If it is about one variant."""


class Tile(NamedTuple):
    text: str
    tone: str = "absent"
    """Or `rate`, `ahead` or `behind`."""
    strength: float = 0


class HeatMap(NamedTuple):
    title: str
    corner: str
    columns: list[str]
    rows: dict[str, list[Tile]]


def all_sections(verdicts: Verdicts) -> list[Section]:
    rungs = studies.ladder_of(verdicts)
    first = _ladder(rungs, verdicts) if rungs else _skipped(verdicts)
    return best_sections(verdicts) + [first] * bool(first.table.rows) + benchmark_sections(verdicts.run_sets)


def best_sections(verdicts: Verdicts) -> list[Section]:
    """One, if it was asked for."""
    if not (best := verdicts.best):
        return []
    rows = []
    for each in best.standings:
        figures = [Cell(number(figure)) for figure in (each.value, *each.figures)]
        behind = (tables.change(each.judgement), tables.interval(each.judgement)) if each.judgement else [ABSENT] * 2
        rows.append([Cell(each.run_set.name), *figures, *map(Cell, behind), _standing(each)])
    headers = ["Variant", best.metric.name, *(limit.metric.name for limit in best.limits)]
    headers += ["Against the best", f"{CONFIDENCE:.0%} interval", "Standing"]
    limits = f", with {' and '.join(map(str, best.limits))}" * bool(best.limits)
    title = f"Best in {best.metric.name}{limits}: {best.winner.name if best.winner else 'none'}"
    return [Section(title, Table(headers, rows, frozenset(range(1, len(headers) - 1))), _answer(best), "best")]


def _standing(standing: Standing) -> Cell:
    if (judgement := standing.judgement) is None:
        return (
            Cell(standing.reason, "bad" if standing.state == "outside" else "unsure")
            if standing.reason
            else Cell("best", "good")
        )
    return Cell(f"tied: {judgement.verdict}" if standing.state == "tied" else judgement.verdict)


def _answer(best: Best) -> str:
    if best.winner is None:
        outside = any(each.state == "outside" for each in best.standings)
        return "No variant is known to be within the limits." if outside else "No variant has the figures to be ranked."
    name, judged = best.winner.name, [each.judgement for each in best.standings if each.judgement]
    if not judged:
        return f"{name} is the only variant that can be chosen."
    threshold = f"{100 * best.threshold:g}%"
    sentences = [f"Every other variant that can be chosen is over {threshold} {best.metric.words[0]} than {name}."]
    if best.tied:
        tied = ", ".join(each.name for each in best.tied)
        sentences = [f"{tied} cannot be told from {name}. That would take a whole interval beyond {threshold}."]
    if any(each.estimate and each.estimate.interval is None for each in judged):
        sentences.append("One run on a side gives no interval, so the order may be luck.")
    elif not best.is_decided:
        sentences.append("More repeats may decide what is inconclusive.")
    sentences.append(f"{best.metric.better.capitalize()} is better.")
    if corrected := tables.correction(len(judged), "rivals", [best.winner]):
        sentences.append(f"The intervals are {corrected}.")
    return " ".join(sentences)


def benchmark_sections(run_sets: list[RunSet]) -> list[Section]:
    """Those whose figures no table of variants has."""
    ratio = studies.sparse_ratio_of(run_sets)
    found = [_sparse_ratio(ratio)] if ratio else []
    found += [_sweep(sweep, each) for each in run_sets if (sweep := studies.sweep_of(each))]
    found += [_collectives(run_sets), _overlaps(run_sets), *(part for each in run_sets for part in _splits(each))]
    return [section for section in found if section.table.rows]


def _skipped(verdicts: Verdicts) -> Section:
    rows = [[Cell(skip.name), Cell(f"It {skip.reason}.")] for skip in verdicts.skipped]
    return Section("Skipped", Table(["Variant", "Reason"], rows), "These variants were not run.")


def _ladder(rungs: list[Rung], verdicts: Verdicts) -> Section:
    figures = [rung.figures or {} for rung in rungs]
    metrics = [metric for metric in studies.RUNG_METRICS if any(metric in own for own in figures)]
    most = {metric: max(own.get(metric, 0) for own in figures) for metric in metrics}
    rows = []
    for rung, own in zip(rungs, figures, strict=True):
        cells = [_rung_figure(metric, own.get(metric), most[metric]) for metric in metrics]
        rows.append([Cell(rung.name, "unsure" * (rung.state == "skipped")), *cells, *_rung_verdict(rung)])
    headers = ["Rung", *(heading(metric, short=True) for metric in metrics), "Change", "Verdict"]
    note = (
        f"The change in {verdicts.metric.name} and the verdict are against the nearest rung before that has figures. "
        f"{verdicts.metric.better.capitalize()} is better. "
        "TFLOPS are a rank's, and memory is the worst rank's peak: allocated on the GPU, and resident on the host."
    )
    return Section("Ladder", Table(headers, rows, frozenset(range(1, len(headers) - 1))), note, "ladder")


def _rung_figure(metric: str, value: float | None, most: float) -> Cell:
    if value is None:
        return Cell(ABSENT)
    with_bar = most and metric not in ("step_ms", "mfu")
    return Cell(formatted(metric, value), bar=value / most if with_bar else None)


def _rung_verdict(rung: Rung) -> list[Cell]:
    if rung.state == "skipped":
        return [Cell(ABSENT), Cell(f"skipped: {rung.reason}", "unsure")]
    if rung.state != "ran":
        return [Cell(ABSENT), Cell(rung.state, "bad")]
    if rung.comparison is None:
        return [Cell(ABSENT), Cell("baseline")]
    main = rung.comparison.main
    return [Cell(tables.change(main)), Cell(tables.verdict(main), tables.tone(main))]


def _sparse_ratio(ratio: SparseRatio) -> Section:
    turn, lightest = ratio.turn_bytes_per_mflop, ratio.loads[0].name
    rows = [
        [
            Cell(load.name),
            *(Cell(number(figure)) for figure in (load.lookup_bytes / 2**20, load.bytes_per_mflop, load.step_ms)),
            Cell(f"{load.lookup_share:z.0%}"),
            Cell(ABSENT if ratio.noisy else "embeddings" if turn and load.bytes_per_mflop > turn else "dense"),
        ]
        for load in ratio.loads
    ]
    headers = ["Variant", "Looked up MiB", "Bytes a dense MFLOP", "Step ms", "Added by lookups", "Bound by"]
    finding = "The step stays dense-bound: with the most lookups, it does not take"
    if turn is not None:
        rough = float(f"{turn:.2g}")
        finding = f"The step turns embedding-bound at about {rough:,g} looked-up bytes a dense MFLOP, where it takes"
    note = f"{finding} twice as long as in {lightest}. All of that variant's step counts as dense work."
    if ratio.noisy:
        note = "The runs are too noisy to tell where the step turns: more lookups ran faster. Raise --repeats."
    return Section("Sparse against dense work", Table(headers, rows, frozenset(range(1, 5))), note, "sparse_ratio")


def _collectives(run_sets: list[RunSet]) -> Section:
    rows = []
    for run_set in run_sets:
        for size in studies.prefixes_in(run_set, "size"):
            sent, latency, algorithm, bus = (run_set.figure(f"{size}/{name}") for name in ("bytes", *_COLLECTIVE_RATES))
            if latency and sent and algorithm and bus is not None:
                # From the mean time, as nccl-tests has it. The mean of the steps' rates would be higher.
                rate = sent / len(run_set.usable[0].ranks) / latency / 1e6
                figures = latency, rate, rate * bus / algorithm
                rows.append([Cell(run_set.name), Cell(size), *(Cell(number(figure)) for figure in figures)])
    headers = ["Variant", "Size", *(heading(f"1B/{name}") for name in _COLLECTIVE_RATES)]
    note = "The latency is the slowest rank's mean. A GB is 10⁹ bytes."
    return Section("Collectives", Table(headers, rows, frozenset(range(1, 5))), note)


def _overlaps(run_sets: list[RunSet]) -> Section:
    rows = []
    for run_set in run_sets:
        exchange, compute, together = times = [run_set.figure(name) for name in _OVERLAP_TIMES]
        if exchange and compute and together:
            hidden = formatted("hidden_share", (exchange + compute - together) / exchange)
            rows.append([Cell(run_set.name), *(Cell(number(ms)) for ms in times), Cell(hidden)])
    table = Table(["Variant", *map(heading, (*_OVERLAP_TIMES, "hidden_share"))], rows, frozenset(range(1, 5)))
    note = (
        "Hidden is the time saved by running the two together, over the exchange's. Noise can take it past 0 or 100%."
    )
    return Section("Overlap", table, note)


def _splits(run_set: RunSet) -> Iterator[Section]:
    profile = studies.ring_profile(run_set)
    for direction, best in studies.best_splits(run_set).items():
        hops = [hop for ring in TRANSFERS[direction] for hop in ring]
        short = hops[0].partition("_")[0]
        timed_alone = [f"{short}_comp_ms", *hops]
        rows = []
        for split, figures in profile.items():
            times = [
                *map(figures.get, timed_alone),
                transfer_ms(direction, split, figures),
                figures.get(f"{direction}_ms"),
            ]
            sent = figures.get(f"{short}_bytes")
            mib = sent and sent / len(run_set.usable[0].ranks) / 2**20
            name = Cell("{}×{}".format(*split), "good" * (split == best))
            rows.append([name, *(Cell(number(figure)) for figure in (*times, mib))])
        headers = ["Split", *(column(f"1x1/{name}").label for name in timed_alone)]
        headers += ["All hops", "Overlapped pass", "MiB a rank"]
        note = (
            f"The best {direction} split of {run_set.name} is {best[0]}×{best[1]}, whose hops take least in all. "
            "Times are the slowest rank's, in ms. A block and a hop are each timed alone."
        )
        yield Section(f"{run_set.name}, {direction}", Table(headers, rows, frozenset(range(1, len(headers)))), note)


def _sweep(sweep: Sweep, run_set: RunSet) -> Section:
    with_memory = any(point.activation_gib is not None for point in sweep.points.values())
    rows = []
    for point in sweep.points.values():
        cells = [Cell(_value(point, axis)) for axis in _AXES]
        cells += [Cell(number(figures.get(each))) for figures in (point.ms, point.tflops) for each in PASSES]
        if point.problem:
            cells[len(_AXES)] = Cell(point.problem, "bad")
        cells.append(Cell(point.yardstick_problem or number(point.yardstick_ms.get("both"))))
        cells += [Cell(_times(point.time_over_yardstick.get(each))) for each in PASSES]
        rows.append(cells + [Cell(number(point.activation_gib and 1024 * point.activation_gib))] * with_memory)
    headers = [*_AXES.values(), "ms fwd", "bwd", "both", "TFLOPS fwd", "bwd", "both"]
    headers += [f"{sweep.yardstick} ms", "Over it fwd", "bwd", "both", *["Kept MiB"] * with_memory]
    note = (
        f"Milliseconds and TFLOPS in bf16, by NVIDIA's formula. They are set against the same with {sweep.yardstick}'s "
        "attention, which is causal softmax, and takes no jagged batch. Under 1×, ours is the faster."
    )
    return Section(
        f"{run_set.name}, by shape", Table(headers, rows, frozenset(range(len(headers)))), note, "sweep", run_set
    )


def heat_maps(run_sets: list[RunSet]) -> dict[RunSet, dict[str, list[HeatMap]]]:
    """Each variant's by the caption of their grid. All share one scale."""
    sweeps = {run_set: sweep for run_set in run_sets if (sweep := studies.sweep_of(run_set))}
    points = [point for sweep in sweeps.values() for point in sweep.points.values()]
    fastest = max((rate for point in points for rate in point.tflops.values()), default=1)
    return {run_set: dict(_draw(sweep, title, fastest) for title in sweep.grids) for run_set, sweep in sweeps.items()}


def _draw(sweep: Sweep, title: str, fastest: float) -> tuple[str, list[HeatMap]]:
    """The length goes across if it varies. The axes left over go down together."""
    points = [sweep.points[name] for name in sweep.grids[title]]
    varying = [axis for axis in _AXES if len({point.shape[axis] for point in points}) > 1]
    across = "length" if "length" in varying or not varying else varying[0]
    down = [axis for axis in varying if axis != across]
    lines: dict[str, list[Point]] = {}
    for point in points:
        lines.setdefault(", ".join(_value(point, axis) for axis in down), []).append(point)
    columns = list(dict.fromkeys(_value(point, across) for point in points))
    corner = " \\ ".join(filter(None, [", ".join(_AXES[axis] for axis in down), _AXES[across]]))

    kinds = {"TFLOPS": lambda point, each: _rate(point, each, fastest)}
    if any(point.yardstick_ms or point.yardstick_problem for point in points):
        kinds[f"Time over {sweep.yardstick}'s"] = _ratio
    maps = [
        HeatMap(f"{kind}, {each}", corner, columns, {row: [tile(at, each) for at in lines[row]] for row in lines})
        for kind, tile in kinds.items()
        for each in PASSES
    ]
    fixed = [f"{_AXES[axis].lower()} {_value(points[0], axis)}" for axis in _AXES if axis not in varying]
    return ", ".join([title, *fixed]).replace(f"{title}, ", f"{title}: ", 1), maps


def _rate(point: Point, each: str, fastest: float) -> Tile:
    if (rate := point.tflops.get(each)) is None:
        return Tile(point.problem or ABSENT)
    return Tile(f"{rate:,.0f}" if rate >= 100 else f"{rate:.2g}" if rate < 1 else f"{rate:.3g}", "rate", rate / fastest)


def _ratio(point: Point, each: str) -> Tile:
    if (ratio := point.time_over_yardstick.get(each)) is None:
        return Tile(point.problem or point.yardstick_problem or ABSENT)
    return Tile(_times(ratio), "behind" if ratio > 1 else "ahead", min(abs(math.log(ratio, _RATIO_OF_FULL_COLOUR)), 1))


def _times(ratio: float | None) -> str:
    return ABSENT if ratio is None else f"{ratio:.2f}×"


def _value(point: Point, axis: str) -> str:
    zipf = point.shape["zipf"] if axis == "length" else None
    return f"Zipf {zipf:g} to {point.shape[axis]:,}" if zipf else f"{point.shape[axis]:,}"
