"""The tables that come from the form of an experiment: a ladder, skipped variants, or a rising load of lookups."""

from recbench.analysis.comparison import Verdicts
from recbench.analysis.ladder import Rung, ladder_of
from recbench.analysis.output import benchmarks, sweeps, tables
from recbench.analysis.output.tables import ABSENT, Cell, Section, Table, number
from recbench.analysis.sparse_ratio import SparseRatio, sparse_ratio_of

_RUNG_COLUMNS = {"step_ms": "Step ms", "tflops": "TFLOPS", "mfu": "MFU"}
_RUNG_COLUMNS |= {"gpu_alloc_gib": "GPU GiB", "rss_gib": "Host GiB"}


def sections(verdicts: Verdicts) -> list[Section]:
    """All that is shown beside the verdicts."""
    rungs, ratio = ladder_of(verdicts), sparse_ratio_of(verdicts.groups)
    found = [_ladder(rungs, verdicts) if rungs else _skipped(verdicts), *([_sparse_ratio(ratio)] if ratio else [])]
    found += [*sweeps.sections(verdicts.groups), *benchmarks.sections(verdicts.groups)]
    return [section for section in found if section.table.rows]


def _skipped(verdicts: Verdicts) -> Section:
    rows = [[Cell(skip.name), Cell(f"It {skip.reason}.")] for skip in verdicts.skipped]
    return Section("Skipped", Table(["Variant", "Reason"], rows), "These variants were not run.")


def _ladder(rungs: list[Rung], verdicts: Verdicts) -> Section:
    columns = [column for column in _RUNG_COLUMNS if any(column in (rung.figures or {}) for rung in rungs)]
    most = {column: max((rung.figures or {}).get(column, 0) for rung in rungs) for column in columns}
    rows = []
    for rung in rungs:
        figures = [_rung_figure(column, (rung.figures or {}).get(column), most[column]) for column in columns]
        rows.append([Cell(rung.name, "unsure" * (rung.state == "skipped")), *figures, *_rung_verdict(rung)])
    headers = ["Rung", *(_RUNG_COLUMNS[column] for column in columns), "Change", "Verdict"]
    note = (
        f"The change in {verdicts.metric.name} and the verdict are against the nearest rung before that has figures. "
        "TFLOPS are a rank's, and memory is the worst rank's peak: allocated on the GPU, and resident on the host."
    )
    return Section("Ladder", Table(headers, rows, frozenset(range(1, len(headers) - 1))), note, "ladder")


def _rung_figure(column: str, value: float | None, most: float) -> Cell:
    if value is None:
        return Cell(ABSENT)
    if column in ("step_ms", "mfu"):
        return Cell(f"{value:.1%}" if column == "mfu" else number(value))
    return Cell(number(value), bar=value / most if most else None)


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
