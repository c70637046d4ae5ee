"""`recbench explain`."""

import json
from argparse import Namespace

from rich.padding import Padding

from recbench.analysis.causes.cost import ADVICE
from recbench.analysis.explanation import Explanation, explain
from recbench.analysis.output import breakdown, formats, tables
from recbench.analysis.selection import select_each
from recbench.cli.results import warn
from recbench.cli.terminal import print_table, results, text
from recbench.errors import require_threshold
from recbench.tracking.catalog import Catalog
from recbench.tracking.location import tracking_uri


def main(args: Namespace) -> int:
    require_threshold("--threshold", args.threshold)
    typed = [args.run] if args.against is None else [args.run, args.against]
    run_set, *baseline = select_each(Catalog(tracking_uri()), typed)
    explanation = explain(run_set, baseline[0] if baseline else None, args.threshold)
    if args.json:
        print(json.dumps(formats.explanation_json(explanation), indent=2))
    else:
        print_explanation(explanation)
    warn(explanation.warnings)
    return 0


def print_explanation(explanation: Explanation) -> None:
    console = results()
    console.print(text(tables.accounting(explanation), "bold"))
    if host_bound := breakdown.host_bound(explanation):
        console.print(text(host_bound, "bold"))
    for place, cost in enumerate(explanation.findings, start=1):
        title = text(f"{place}. {cost.cause}: {cost.ms_per_step:,.2f} ms a step", "bold red")
        console.print()
        console.print(title, text(f"({scope})" if (scope := tables.scope(cost, explanation)) else "", "dim"))
        for line in filter(None, [cost.evidence, cost.where and f"Where: {cost.where}", f"Try: {ADVICE[cost.cause]}"]):
            console.print(Padding(text(line), (0, 0, 0, 3), expand=False))
    if not explanation.findings and explanation.step_ms is not None:
        console.print("No findings.")
    console.print()
    for aside in tables.asides(explanation):
        console.print(text(aside))
    for heading, table, notes in breakdown.parts(explanation):
        console.print()
        rows = [[text(cell.text, "dim" if cell.tone else "") for cell in row] for row in table.rows]
        print_table(heading, table.headers, rows, table.numeric, gap=False)
        for note in notes:
            console.print(text(note))
