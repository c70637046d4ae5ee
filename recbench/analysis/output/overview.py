"""The one table that `recbench run` ends with: as many of a study's figures as fit, and what it makes of them."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

from recbench.analysis.causes.machine import MachineState
from recbench.analysis.comparison import Verdicts
from recbench.analysis.explanation import Explanation
from recbench.analysis.judgement import DIVERGED, INCONCLUSIVE
from recbench.analysis.metrics import PER_SAMPLE
from recbench.analysis.output import tables
from recbench.analysis.output.tables import ABSENT, SPREAD, Cell, Table
from recbench.analysis.runsets import RunSet
from recbench.analysis.statistics import CONFIDENCE, MOST_REPEATS
from recbench.analysis.studies import sparse_ratio_of
from recbench.records import FIRST_REPEATS, SHORT_COMMIT, StudyTag

_ALWAYS = ("variant", "step_ms.mean", PER_SAMPLE.name, "change", "verdict")
_AS_ROOM_ALLOWS = (
    # What only some experiments have is what they are run for.
    ("lookup_ms.mean",),
    ("cache_hit_rate.mean",),
    ("imbalance_before.mean", "imbalance_after.mean"),
    ("test/auc", "test/hr_at_10", "test/ndcg_at_10"),
    ("val/auc", "val/item_mean_auc", "val/hr_at_10"),
    ("lookup_forward_ms.mean", "lookup_backward_ms.mean"),
    ("samples_per_s",),
    ("gpu_alloc_gib.max",),
    ("rss_gib.max",),
    ("cause",),
    ("tflops",),
    ("mfu",),
    ("baseline",),
    ("interval",),
    ("val/ne", "val/ndcg_at_10"),
    (SPREAD,),
)
"""The most wanted first. Those in one tuple are shown together, or not at all."""
_WORDS = ("variant", "baseline", "verdict", "cause")


class Overview(NamedTuple):
    title: str
    table: Table
    notes: list[str]


def overview(verdicts: Verdicts, explanations: dict[RunSet, Explanation], fits: Callable[[Table], bool]) -> Overview:
    repeats = max(len(variant.runs) for variant in verdicts.run_sets)
    available = _columns(verdicts, explanations, repeated=repeats > 1)
    against = _baselines_in_words(verdicts)
    shown = {*_ALWAYS} if against else {*_ALWAYS, "baseline"}
    for together in _AS_ROOM_ALLOWS:
        if fits(_table(available, shown.union(together))):
            shown.update(together)

    notes = [*_missing_runs(verdicts), *_worse_checks(verdicts), *_state_of_the_machine(verdicts)]
    if "cause" not in shown:
        notes += _causes_in_words(available)
    if "change" in available:
        baseline = "the baseline" if "baseline" in shown else against
        notes.append(f"The change is in {tables.judged_in(verdicts)}, against {baseline}. Less is better.")
        notes += [tables.PER_SAMPLE_NOTE] * bool(verdicts.per_sample)
    notes += _lack_of_verdicts(verdicts, repeats)
    return Overview(_title(verdicts, repeats), _table(available, shown), notes)


def _title(verdicts: Verdicts, repeats: int) -> str:
    size = verdicts.run_sets[0].tag(StudyTag.SIZE)
    facts = filter(None, [size and f"{size} size", f"{repeats} repeat{'s' * (repeats > 1)}"])
    return f"{verdicts.title}: {tables.headline(verdicts, with_verdicts=repeats > 1)} ({', '.join(facts)})"


def _columns(verdicts: Verdicts, explanations: dict[RunSet, Explanation], repeated: bool) -> dict[str, list[Cell]]:
    """Each is a header and a cell for each variant that ran. One that would be empty is left out."""
    variants = verdicts.run_sets
    found = {"variant": [Cell("Variant"), *(Cell(variant.name) for variant in variants)]}
    for metric, cells in tables.figure_cells(variants).items():
        header = "\n".join(tables.figure_heading(metric, short=True).rsplit(" ", 1))
        found[metric] = list(map(Cell, [header, *cells]))
    if verdicts.per_sample:
        times = (tables.number(variant.mean(PER_SAMPLE)) for variant in variants)
        found[PER_SAMPLE.name] = list(map(Cell, ["\n".join(tables.PER_SAMPLE_HEADING.rsplit(" ", 1)), *times]))

    headers = {"baseline": "Baseline", "change": "Change", "interval": f"{CONFIDENCE:.0%} interval"}
    headers |= {"verdict": "Verdict" if repeated else "", "cause": "Largest cause"}
    judged = [_judged(variant, verdicts, explanations[variant], repeated) for variant in variants]
    for key, header in headers.items():
        if any(key in own and own[key].text != ABSENT for own in judged):
            found[key] = [Cell(header), *(own.get(key, Cell("")) for own in judged)]
    return found


def _judged(variant: RunSet, verdicts: Verdicts, explanation: Explanation, repeated: bool) -> dict[str, Cell]:
    if variant.has_only_diverged:
        return {"verdict": Cell(DIVERGED, "bad")}
    if not variant.usable:
        finished = any(run.status == "FINISHED" for run in variant.runs)
        state = "out of memory" if variant.out_of_memory else "not timed" if finished else "failed"
        return {"verdict": Cell(state, "bad")}
    if not (comparison := verdicts.comparison_of(variant)):
        return {}
    main = comparison.main
    cells = {
        "baseline": Cell(comparison.baseline.name),
        "change": Cell(tables.change(main)),
        "interval": Cell(tables.interval(main)),
        "cause": Cell(tables.largest_cause(explanation)),
    }
    return cells | ({"verdict": Cell(main.verdict, tables.tone(main))} if repeated else {})


def _table(available: dict[str, list[Cell]], shown: set[str]) -> Table:
    keys = [key for key in available if key in shown]
    headers, *rows = map(list, zip(*(available[key] for key in keys), strict=True))
    numeric = frozenset(at for at, key in enumerate(keys) if key not in _WORDS)
    return Table([header.text for header in headers], rows, numeric)


def _baselines_in_words(verdicts: Verdicts) -> str | None:
    """If a few words can stand in for the column."""
    pairs = {(each.baseline, each.candidate) for each in verdicts.comparisons if each.candidate.usable}
    if commit := next(filter(None, (baseline.tag(StudyTag.AGAINST) for baseline, _ in pairs)), None):
        return f"the same variant at {commit[:SHORT_COMMIT]}"
    if len(names := {baseline.name for baseline, _ in pairs}) == 1:
        return names.pop()
    neighbours = pairwise(variant for variant in verdicts.run_sets if variant.usable)
    return "the nearest variant above that has figures" if pairs <= set(neighbours) else None


def _causes_in_words(available: dict[str, list[Cell]]) -> Iterator[str]:
    """One long cell can cost the whole column its place."""
    for variant, cause in zip(available["variant"][1:], available.get("cause", [])[1:], strict=False):
        if cause.text not in ("", ABSENT):
            yield f"{variant.text}: the largest cause is {cause.text}."


def _missing_runs(verdicts: Verdicts) -> Iterator[str]:
    for variant in verdicts.run_sets:
        if failed := [run for run in variant.runs if run.status != "FINISHED"]:
            how = "out of memory" if all(run.out_of_memory for run in failed) else "failed"
            yield f"{variant.name}: {len(failed)} of {len(variant.runs)} {how}."
        if variant.diverged:
            count = f"{len(variant.diverged)} of {len(variant.runs)}"
            yield f"{variant.name}: {count} {tables.divergence(variant)}{' or later' * (len(variant.diverged) > 1)}."
    for skip in verdicts.skipped:
        yield f"{skip.name}: skipped. It {skip.reason}."


def _state_of_the_machine(verdicts: Verdicts) -> Iterator[str]:
    states = {variant.name: MachineState.of(variant) for variant in verdicts.run_sets if variant.usable}
    if waits := [state.wait_share for state in states.values() if state.is_busy and state.wait_share]:
        yield (
            f"The machine was busy, so the times are too long: {len(waits)} of {len(states)} variant(s) waited for a "
            f"core, for up to {max(waits):.0%} of a step."
        )
    for name, state in states.items():
        if state.faults and state.clock_mhz:
            yield f"{name}: the GPU was throttled, to {state.clock_in_words()}."


def _worse_checks(verdicts: Verdicts) -> Iterator[str]:
    for comparison in (each for each in verdicts.comparisons if not each.candidate.diverged):
        # Of a variant that is slower, it goes without saying that the tail is slower too.
        checks = [each for each in comparison.checks if each.regressed and each.verdict != comparison.main.verdict]
        if worse := [f"{each.metric.label} ({tables.change(each)})" for each in checks]:
            yield f"{comparison.candidate.name}: worse than {comparison.baseline.name} in {', '.join(worse)}."


def _lack_of_verdicts(verdicts: Verdicts, repeats: int) -> Iterator[str]:
    judged = [each.main for each in verdicts.comparisons if each.main.estimate]
    undecided = [each.repeats_needed for each in judged if each.verdict == INCONCLUSIVE]
    if len(verdicts.run_sets) > 1 and not verdicts.comparisons and not sparse_ratio_of(verdicts.run_sets):
        yield f"There are no verdicts, as {tables.why_uncompared(verdicts)}."
    elif judged and repeats == 1:
        yield f"One repeat cannot tell a change from noise. For a verdict, run with --repeats {FIRST_REPEATS}."
    elif needed := [count for count in undecided if count]:
        which = "what is" if len(needed) == len(undecided) else "some of what is"
        flag = "--max-repeats" if verdicts.run_sets[0].tag(StudyTag.LOOKS) else "--repeats"
        yield f"To decide {which} inconclusive, try {flag} {max(*needed, repeats + 1)}."
    elif undecided:
        yield f"What is inconclusive would take over {MOST_REPEATS} repeats: it is noisy, or near the threshold."
