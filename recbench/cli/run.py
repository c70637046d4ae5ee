"""`recbench run`."""

import shlex
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from recbench.cli.terminal import log, plain_table, results, text
from recbench.credentials import hide, without_credentials
from recbench.errors import UsageError, require_threshold
from recbench.records import DEFAULT_MAX_REPEATS
from recbench.runner.command import Command
from recbench.runner.resolve import Options, Resolved
from recbench.runner.run import Request, run_experiment
from recbench.runner.study import CheckedVariant, OnProgress, Outcome, Study
from recbench.supervisor.agents import AgentLost
from recbench.supervisor.cluster import Cluster
from recbench.tracking.location import tracking_uri

if TYPE_CHECKING:
    from recbench.analysis.comparison import Criteria
    from recbench.tracking.runs import Run
    from recbench.tracking.store import MlflowStore


def main(args: Namespace) -> int:
    names = args.variant and [name.strip() for name in ",".join(args.variant).split(",")]
    options = Options(args.size, args.set, args.data, args.profile)
    if args.max_repeats is not None and not args.until_decided:
        raise UsageError("--max-repeats is the limit of --until-decided. For a fixed number, give --repeats.")
    if args.better and not args.best:
        raise UsageError("--better says which way --best is better. Give both, or neither.")
    require_threshold("--threshold", args.threshold)
    most = DEFAULT_MAX_REPEATS if args.until_decided and args.max_repeats is None else args.max_repeats
    gated, terminal = args.fail_on_regression or args.strict, _RunTerminal(args)
    seeks_best = args.best is not None or bool(args.within)
    request = Request(
        options,
        names,
        args.repeats,
        args.resume,
        args.dry_run,
        against=args.against,
        max_repeats=most,
        threshold=args.threshold,
        gated=gated,
        seeks_best=seeks_best,
    )
    if seeks_best and (goal := terminal.criteria().goal):
        goal.check()  # Before any run.
    try:
        succeeded = run_experiment(args.experiment, request, terminal)
    except AgentLost as error:
        log.print(f"recbench: the job ends here. {error}")
        return 1
    if terminal.refusal:
        raise terminal.refusal
    if not succeeded or terminal.passed is False:
        return 1
    if gated and terminal.passed:
        terminal.note("The gate passes.")
    return 0


class Terminal:
    """A study's progress, on stderr."""

    def note(self, words: str) -> None:
        log.print(*map(text, words.splitlines()), sep="\n")

    def progress(self, label: str, run: Callable[[OnProgress], Outcome]) -> Outcome:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        # Redrawn only when polled: on a small machine, an animation would take time from the run.
        with Progress(*columns, console=log, auto_refresh=False, transient=True, disable=not log.is_terminal) as bar:
            task = bar.add_task(label, total=None)
            outcome = run(lambda done, total: bar.update(task, completed=done, total=total, refresh=True))
        log.print(f"{label}: {_how_it_went(outcome)}")
        return outcome


class _RunTerminal(Terminal):
    def __init__(self, args: Namespace) -> None:
        self._args = args
        self.passed: bool | None = None
        """None where no results are shown: in a dry run, and on a launcher's other ranks."""
        self.refusal: UsageError | None = None
        """Of a metric that the runs turn out to lack. It waits until their results are shown."""

    def criteria(self) -> "Criteria":
        from recbench.cli.results import criteria_of

        return criteria_of(self._args)

    def results(self, experiment: str, runs: "list[Run]", store: "MlflowStore | None") -> None:
        from recbench.analysis.comparison import compare_study
        from recbench.analysis.selection import by_variant
        from recbench.cli.results import conclude, passes_gate
        from recbench.cli.ui import study_links
        from recbench.tracking.ui import ReportNotStored

        links = store and study_links(store, experiment, runs, self._args.port)
        variants, criteria = by_variant(runs), self.criteria()
        try:
            verdicts = compare_study(experiment, variants, criteria)
        except UsageError as error:
            verdicts = compare_study(experiment, variants, replace(criteria, goal=None))
            self.refusal = UsageError(f"{error} The runs are kept, and `recbench compare` takes the same flags.")
        try:
            conclude(experiment, runs, store, verdicts)
        except ReportNotStored as error:
            self.note(f"Warning: {error}")
        if links:
            print(links, flush=True)
        self.passed = passes_gate(verdicts)

    def dry_run(self, title: str, study: Study, resolved: Resolved, repeats: int, cluster: Cluster | None) -> None:
        rows = [{"Variant": name, "Runs": repeats} | _what_starts(each) for name, each in study.checked.items()]
        table = plain_table()
        for header in rows[0]:
            table.add_column(header, overflow="fold")
        for row in rows:
            table.add_row(*(text(str(cell or "-")) for cell in row.values()))
        console = results()
        console.print(text(title, "bold"))
        console.print(table, "")
        for skip in resolved.skipped:
            console.print(text(f"Skipped: {skip.name} {skip.reason}."), soft_wrap=True)
        by = f"{cluster.launcher}, with rank 0 at {cluster.address}" if cluster else "recbench, on this machine"
        console.print(text(f"Ranks: started by {'the command' if 'Command' in rows[0] else by}"), soft_wrap=True)
        console.print(text(f"Store: {without_credentials(tracking_uri())}"), soft_wrap=True)
        console.print("Every variant passed its checks. Nothing was started, and the store was not opened.")


def _what_starts(checked: CheckedVariant) -> dict[str, object]:
    topology, env = checked.topology, checked.env
    # The variant's own, without those that lead to a commit's code.
    own = {key[4:]: value for key, value in checked.tags.items() if key.startswith("env.") and key != "env.python"}
    variables = " ".join(f"{name}={value}" for name, value in own.items())
    if isinstance(checked.job, Command):
        return {"Command": hide(shlex.join(checked.job.arguments)), "Variables": variables}
    ranks = {"Nodes": topology.nodes, "Ranks": checked.ranks, "Device": topology.device, "Backend": topology.backend}
    return ranks | {"Python": env.python or sys.executable, "Variables": variables}


def _how_it_went(outcome: Outcome) -> str:
    if outcome.failure and outcome.run.out_of_memory:  # Its traceback, in the run's failure.txt, would tell no more.
        return f"out of memory. {outcome.failure.headline}"
    if outcome.failure:
        return f"failed. {outcome.failure}"
    if (step := outcome.run.diverged_at) is not None:
        return f"diverged at step {step:,}"
    if "step_ms.mean" in outcome.run.metrics:
        return f"{outcome.run.metrics['step_ms.mean']:,.1f} ms a step"
    return "no untraced step after warm-up. Train for longer, or warm up or trace fewer steps."
