"""`recbench ui`."""

import sys
from argparse import Namespace

from recbench.tracking.location import is_server, tracking_uri
from recbench.tracking.runs import Run
from recbench.tracking.store import MlflowStore
from recbench.tracking.ui import Site, require_ui, run_list_links, serve, study_of
from recbench.tracking.views import comparison_route, run_list_route


def main(args: Namespace) -> int:
    store = MlflowStore(tracking_uri())
    if is_server(store.uri):  # It has a UI of its own.
        _print_links(store, args.port)
        return 0
    require_ui()
    print("Starting the MLflow UI. Stop it with Ctrl-C.", file=sys.stderr)
    with serve(store, args.port) as server:
        _print_links(store, args.port)
        return 1 if server.wait() else 0


def study_links(store: MlflowStore, experiment: str, runs: list[Run], port: int | None) -> str:
    """What `recbench run` ends with."""
    site, experiment_id = Site.of(store, port), store.experiment_id(experiment)
    lines = [f"In MLflow{site.hint}:", site.link(run_list_route(experiment_id))]
    if (study := study_of(runs)) and len(runs) > 1:
        lines += ["This study's variants, side by side:", site.link(comparison_route(experiment_id, study))]
    return "\n".join(lines)


def _print_links(store: MlflowStore, port: int) -> None:
    links = run_list_links(store, port)
    if not links:
        print("There are no runs yet. `recbench run smoke` makes some, and prints their link.", file=sys.stderr)
    for name, link in links.items():
        print(f"{name:{max(map(len, links))}}  {link}", flush=True)
