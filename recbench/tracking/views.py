"""The views that our links open in MLflow's UI, whose own show no metrics, and the tags that they group runs by.

A view is a tag of the experiment, in the format of the UI's shared views.
"""

import base64
import json
import re
import zlib
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from typing import Any

from recbench.columns import HEADLINE_METRICS, TIMED_STEPS_SERIES
from recbench.records import DIVERGED_TAG, StudyTag, at_commit

VIEW_NAME = "recbench"
VIEW_TAG_PREFIX = "mlflow.sharedViewState."
RUN_LIST_TAG = VIEW_TAG_PREFIX + VIEW_NAME
VARIANT_TAG, STUDY_TAG = "recbench.variant", "recbench.study"

_SECTION = "Headline"
_CHARTED = (
    *("step_ms.mean", TIMED_STEPS_SERIES, "samples_per_s", "gpu_alloc_gib.max", "rss_gib.max", "mfu"),
    *("lookup_ms.mean", "cache_hit_rate.mean", "val/auc", "val/ndcg_at_10"),
)
_MOST_FOLDED = 50  # Their names have to fit into a tag.


def variant_name(run_name: str, tags: Mapping[str, str]) -> str:
    """What a run shares with its repeats."""
    return at_commit(run_name, commit) if (commit := tags.get(StudyTag.AGAINST)) else run_name


def study_name(invocation: str, start_time: float) -> str:
    return f"{minute(start_time)} ({invocation[:8]})"


def minute(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"


def is_study_id(invocation: str) -> bool:
    """Whether it can go into a search filter and a link as it is. Anyone can set the tag."""
    return bool(re.fullmatch(r"[\w-]{1,100}", invocation, re.ASCII))


def study_filter(invocation: str) -> str:
    return f"tags.`{StudyTag.INVOCATION}` = '{invocation}'"


def comparison_name(invocation: str) -> str:
    return f"{VIEW_NAME}-{invocation[:12]}"


def run_list_route(experiment_id: str) -> str:
    return _route(experiment_id, f"viewStateShareKey={VIEW_NAME}")


def comparison_route(experiment_id: str, invocation: str) -> str:
    return _route(experiment_id, f"compareRunsMode=CHART&viewStateShareKey={comparison_name(invocation)}")


def _route(experiment_id: str, query: str) -> str:
    # Without the workflow type, the UI opens in its GenAI mode, which has no run list.
    return f"/experiments/{experiment_id}/runs?workflowType=machine_learning&{query}"


def run_list_view() -> str:
    labels = {f"tags.`{STUDY_TAG}`": 230, f"tags.`{VARIANT_TAG}`": 150}
    return json.dumps(_list_of(_figure_widths() | labels))


def comparison_view(study: str, variants: Collection[str], metrics: Collection[str]) -> str:
    """A study's repeats grouped by variant, with charts of the headline figures that are among `metrics`.

    Each study has its own, as the UI ignores a view whose link has a filter. So it is stored compressed.
    """
    section = {"uuid": _SECTION, "name": _SECTION, "display": True, "isReordered": True, "columns": 2}
    view = _list_of(_figure_widths()) | {
        "searchFilter": f"tags.`{STUDY_TAG}` = '{study}'",
        "groupBy": {"aggregateFunction": "average", "groupByKeys": [{"mode": "tag", "groupByData": VARIANT_TAG}]},
        "groupsExpanded": {f"tag.{VARIANT_TAG}.{variant}": False for variant in list(variants)[:_MOST_FOLDED]},
        "runsHiddenMode": "SHOW_ALL",
        "compareRunCharts": [_chart(name) for name in _CHARTED if name in metrics],
        "compareRunSections": [section | {"cardHeight": min(max(330, 170 + 24 * len(variants)), 900)}],
        "isAccordionReordered": True,  # Or the sections that the UI adds would be sorted in front of ours.
    }
    return "deflate;" + base64.b64encode(zlib.compress(json.dumps(view).encode())).decode()


def _figure_widths() -> dict[str, int]:
    # The default width would cut the three `malloc_retries` headers to the same text. The least fits 0.0012345.
    widths = {f"metrics.`{name}`": max(96, 7 * len(name) + 26) for name in HEADLINE_METRICS}
    return {f"tags.`{DIVERGED_TAG}`": 7 * len(DIVERGED_TAG) + 26} | widths


def _list_of(widths: dict[str, int]) -> dict[str, Any]:
    columns = {"selectedColumns": list(widths), "columnOrder": list(widths), "columnWidths": widths}
    return columns | {"orderByKey": "attributes.start_time", "orderByAsc": False}


def _chart(metric: str) -> dict[str, Any]:
    chart = {"uuid": metric, "type": "BAR", "metricKey": metric, "metricSectionId": _SECTION}
    line = {"type": "LINE", "xAxisKey": "step", "scaleType": "linear", "xAxisScaleType": "linear", "lineSmoothness": 0}
    return chart | (line if metric == TIMED_STEPS_SERIES else {})
