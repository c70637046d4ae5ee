"""`recbench compare`."""

import json
from argparse import Namespace
from pathlib import Path

from recbench.analysis.comparison import Verdicts, compare_all
from recbench.analysis.output import data, markdown, tables
from recbench.analysis.selection import pair_with_baselines, select, select_experiment, skipped_beside, tell_apart
from recbench.cli.results import log_to_mlflow, print_section, print_sections, print_verdicts, warn
from recbench.cli.terminal import log, results, text
from recbench.errors import UsageError, require_threshold
from recbench.tracking.catalog import Catalog
from recbench.tracking.location import tracking_uri


def main(args: Namespace) -> int:
    require_threshold("--threshold", args.threshold)
    catalog = Catalog(tracking_uri())
    verdicts = _compare(catalog, args)
    if args.fail_on_regression and not verdicts.comparisons:
        raise UsageError("There is nothing to gate on: it takes two variants with one workload, or a CANDIDATE.")

    if args.json:
        print(json.dumps(data.verdicts_json(verdicts), indent=2))
    elif args.markdown:
        print(markdown.document(verdicts))
    elif args.csv:
        print(data.verdicts_csv(verdicts), end="")
    else:
        print_sections(verdicts)
        print_verdicts(verdicts)
        print_section(results(), "What differs", tables.difference_table(verdicts))
    warn(verdicts.warnings)

    if args.html or args.log:
        from recbench.analysis.output import report  # Matplotlib is slow to import.

        explanations = report.explain_all(verdicts)
        page = report.render(verdicts, explanations)
        if args.html:
            _write(args.html, page)
        if args.log:
            log_to_mlflow(catalog.store, verdicts, explanations, page)
    gate_failures = verdicts.gate_failures if args.fail_on_regression else []
    for gate_failure in gate_failures:
        log.print(text(f"The gate fails: {gate_failure}."))
    return 1 if gate_failures else 0


def _compare(catalog: Catalog, args: Namespace) -> Verdicts:
    judging = args.metric, args.threshold, args.better and args.better == "more"
    if not args.candidates and (groups := select_experiment(catalog, args.baseline)):
        return compare_all(args.baseline, groups, pair_with_baselines(groups), *judging, skipped_beside(groups))
    typed = [args.baseline, *dict.fromkeys(args.candidates)]
    groups = [select(catalog, each) for each in typed]
    tell_apart(groups, typed)
    title = " and ".join(dict.fromkeys(run.experiment for group in groups for run in group.runs))
    return compare_all(title, groups, [(groups[0], each) for each in groups[1:]], *judging)


def _write(path: Path, page: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    log.print(f"The report is in {path}.")
