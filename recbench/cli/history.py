"""`recbench history`."""

import json
from argparse import Namespace

from rich.padding import Padding

from recbench.analysis.commits import CommitGraph
from recbench.analysis.history import History, history_of
from recbench.analysis.output import history as output
from recbench.analysis.selection import select_name
from recbench.cli.results import warn
from recbench.cli.terminal import results, text, write_page
from recbench.errors import UsageError
from recbench.tracking.catalog import Catalog
from recbench.tracking.location import tracking_uri

_WIDEST_CHART = 100
_STYLES = {"bad": "bold red", "good": "bold green", "": "bold"}
_AS_ASCII = str.maketrans("•─│┤└", "o-|++")


def main(args: Namespace) -> int:
    graph = CommitGraph(args.repo)
    if args.repo and graph.problem:
        raise UsageError(f"--repo must name a git repository. {graph.problem}")
    catalog = Catalog(tracking_uri())
    experiment, name, revision = select_name(catalog, args.runs)
    history = history_of(catalog.runs(experiment, name), args.metric, graph, revision)
    try:
        if args.json:
            print(json.dumps(output.as_json(history), indent=2))
        else:
            _print(history)
        warn(history.warnings)
    finally:  # Even if the output's reader has left.
        if args.html:
            write_page(args.html, output.page(history))
    return 0


def _print(history: History) -> None:
    console = results()
    console.print(text(output.title(history), "bold"))
    console.print(text(output.facts(history), "dim"), end="\n\n")
    for line in output.text_chart(history, min(console.width, _WIDEST_CHART)):
        console.print(text(line.translate(_AS_ASCII) if console.options.ascii_only else line), no_wrap=True)
    console.print()
    console.print(text(output.summary(history)))
    for place, finding in enumerate(output.findings(history), start=1):
        console.print()
        console.print(text(f"{place}. {finding.title}", _STYLES[finding.tone]))
        for line in finding.lines:
            console.print(Padding(text(line), (0, 0, 0, 3), expand=False))
    if asides := output.asides(history):
        console.print("", *map(text, asides), sep="\n")
