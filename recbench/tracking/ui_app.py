"""The app that `recbench ui` has MLflow's server run: MLflow's own, guards and all, with a script added to its page."""

import json
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import mlflow
from jinja2.utils import htmlsafe_json_dumps
from mlflow import MlflowClient
from packaging.version import Version

from recbench.tracking.views import RUN_LIST_TAG, VIEW_NAME

APP_NAME = "recbench"
STORE_VARIABLE = "MLFLOW_BACKEND_STORE_URI"
SERVED_BY_UVICORN = Version(mlflow.__version__) >= Version("3.3")  # Older ones serve with gunicorn.

# MLflow gives a description's tables no style, and until it is opened shows a line and a half of it.
_STYLE = """
div:has(> div > p > a[href$="/report.html"]) {
  word-break: normal !important;
  > div > p { margin-bottom: 4px; }
  > div > table { margin: 8px 0; font-variant-numeric: tabular-nums; }
  > div > table :is(th, td) { text-align: left; border-bottom: 1px solid #8884; }
  &:has(~ [data-component-id$=".expand_button"]) {
    max-height: 100px !important;
    > div { overflow: hidden; -webkit-line-clamp: 3 !important; }
    > div > :is(table, table ~ *) { display: none; }
  }
}
"""


def register(folder: Path) -> None:
    """MLflow finds an app only by an entry point, which a source tree lacks. This puts one in a folder for its path."""
    (distribution := folder / "recbench_ui-0.dist-info").mkdir()
    (distribution / "METADATA").write_text("Metadata-Version: 2.1\nName: recbench-ui\nVersion: 0\n")
    (distribution / "entry_points.txt").write_text(f"[mlflow.app]\n{APP_NAME} = {__name__}:create_app\n")


def create_app() -> Any:
    from flask import Response, request
    from mlflow.server import app

    index = Path(str(app.static_folder), "index.html")

    @app.before_request  # After MLflow's own checks, which were added first.
    def page() -> Response | None:
        if request.path != "/" or request.method != "GET":
            return None
        html = index.read_text(encoding="utf-8").replace("</head>", f"{_additions()}</head>", 1)
        return Response(html, headers={"Cache-Control": "no-store"})

    if not SERVED_BY_UVICORN:
        return app
    from mlflow.server import fastapi_app

    return fastapi_app.app


def _additions() -> str:
    script = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    arguments = ", ".join(map(htmlsafe_json_dumps, (VIEW_NAME, _run_list_views())))
    return f"<style>{_STYLE}</style><script>{{\n{script}\nkeepViews({arguments});\n}}</script>"


def _run_list_views() -> dict[str, Any]:
    """By the experiment's id."""
    views, token = {}, None
    while True:
        experiments = _client().search_experiments(page_token=token)
        for experiment in experiments:
            with suppress(KeyError, ValueError):  # It has none, or one that is not ours. That is left to MLflow.
                views[experiment.experiment_id] = json.loads(experiment.tags[RUN_LIST_TAG])
        if not (token := experiments.token):
            return views


@cache
def _client() -> MlflowClient:
    return MlflowClient(os.environ[STORE_VARIABLE])
