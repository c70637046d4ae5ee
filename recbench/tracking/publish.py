"""Puts a report among runs' artifacts, and a verdict table in their experiment's description."""

import re
from collections.abc import Iterable

from mlflow import MlflowException

from recbench.errors import UsageError
from recbench.tracking.credentials import hide
from recbench.tracking.store import Store

REPORT_ARTIFACT = "report.html"

_DESCRIPTION = "mlflow.note.content"
_START, _END = "<!-- recbench verdicts -->", "<!-- end of recbench verdicts -->"
_MAX_DESCRIPTION = 5000  # The least that any of MLflow's stores takes.


def publish(store: Store, run_ids: Iterable[str], page: str, table: str) -> None:
    """The description is that of the last run's experiment. What the user wrote there stays."""
    client = store.client
    try:
        for run_id in run_ids:
            client.log_text(run_id, page, REPORT_ARTIFACT)
        experiment = client.get_experiment(client.get_run(run_id).info.experiment_id)
        described = experiment.tags.get(_DESCRIPTION, "")
        own = re.sub(f"{_START}.*?{_END}", "", described, flags=re.DOTALL).strip()
        link = f"[Open the report](#{report_route(experiment.experiment_id, run_id)})"
        store.tag_experiment(experiment.experiment_id, _DESCRIPTION, _describe(own, table, link))
    except (MlflowException, OSError) as error:
        cause = hide(str(error), store.uri)
        raise UsageError(f"The runs are stored, but their report could not be: {cause}") from None


def report_route(experiment_id: str, run_id: str) -> str:
    return f"/experiments/{experiment_id}/runs/{run_id}/artifacts/{REPORT_ARTIFACT}"


def _describe(own: str, table: str, link: str) -> str:
    lines, cut = table.splitlines(), list[str]()
    while True:
        description = "\n\n".join(filter(None, [own, _START, "\n".join(lines), *cut, link, _END]))
        if len(description) <= _MAX_DESCRIPTION or not lines:
            return description
        lines, cut = lines[:-1], ["The rest is in the report."]
