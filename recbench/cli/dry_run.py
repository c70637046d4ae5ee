"""What `recbench run --dry-run` prints."""

import sys

from recbench.cli.terminal import plain_table, results, text
from recbench.runner.study import Study, shown_variables
from recbench.supervisor.cluster import Cluster
from recbench.tracking.location import tracking_uri, without_credentials


def print_dry_run(title: str, study: Study, repeats: int, cluster: Cluster | None) -> None:
    table = plain_table()
    for header in ("Variant", "Runs", "Nodes", "Ranks", "Device", "Backend", "Python", "Variables"):
        table.add_column(header, overflow="fold")
    for variant, checked in study.checked.items():
        layout = checked.layout
        cells = variant, repeats, layout.nodes, checked.ranks, layout.device, layout.backend
        variables = " ".join(f"{name}={value}" for name, value in shown_variables(checked.build).items())
        table.add_row(*(text(str(cell or "-")) for cell in (*cells, checked.build.python or sys.executable, variables)))
    console = results()
    console.print(text(title, "bold"))
    console.print(table, "")
    for skip in study.skipped:
        console.print(text(f"Skipped: {skip.name} {skip.reason}."), soft_wrap=True)
    started = f"by {cluster.launcher}, with rank 0 at {cluster.address}" if cluster else "by recbench, on this machine"
    console.print(text(f"Ranks: started {started}"), soft_wrap=True)
    console.print(text(f"Store: {without_credentials(tracking_uri())}"), soft_wrap=True)
    console.print("Every variant passed its checks. Nothing was started, and the store was not opened.")
