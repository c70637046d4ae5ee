"""`recbench compare`."""

import json
from argparse import Namespace

from recbench.analysis.comparison import Criteria, Verdicts, compare_study, compare_with_first
from recbench.analysis.explanation import explain_all
from recbench.analysis.output import formats
from recbench.analysis.selection import select_each, select_study
from recbench.cli.results import criteria_of, passes_gate, print_comparison, warn
from recbench.cli.terminal import write_page
from recbench.errors import UsageError
from recbench.tracking.catalog import Catalog
from recbench.tracking.location import tracking_uri


def main(args: Namespace) -> int:
    criteria = criteria_of(args, args.metric if args.metric_given else None)
    catalog = Catalog(tracking_uri())
    verdicts = _compare(catalog, args, criteria)
    if criteria.gate and not (verdicts.comparisons or any(each.diverged for each in verdicts.run_sets)):
        raise UsageError("There is nothing to gate on: it takes two variants with one workload, or a CANDIDATE.")

    try:
        _print(verdicts, args)
    finally:  # Even if the output's reader has left.
        if args.html or args.log:
            _keep_report(verdicts, catalog, args)
    return 0 if passes_gate(verdicts) else 1


def _compare(catalog: Catalog, args: Namespace, criteria: Criteria) -> Verdicts:
    if not args.candidates and (variants := select_study(catalog, args.baseline)):
        return compare_study(args.baseline, variants, criteria)
    return compare_with_first(select_each(catalog, [args.baseline, *dict.fromkeys(args.candidates)]), criteria)


def _print(verdicts: Verdicts, args: Namespace) -> None:
    if args.json:
        print(json.dumps(formats.verdicts_json(verdicts), indent=2))
    elif args.markdown:
        print(formats.verdicts_markdown(verdicts))
    elif args.csv:
        print(formats.verdicts_csv(verdicts), end="")
    else:
        print_comparison(verdicts)
    warn(verdicts.warnings)


def _keep_report(verdicts: Verdicts, catalog: Catalog, args: Namespace) -> None:
    from recbench.analysis.output import report  # Matplotlib is slow to import.

    explanations = explain_all(verdicts)
    if args.html:
        write_page(args.html, report.render(verdicts, explanations))
    if args.log:
        report.publish(catalog.store, verdicts, explanations)
