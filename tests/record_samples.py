"""Refreshes `recorded/` from the latest `recbench run regressions` on a GPU: one run of each variant, cut down."""

import gzip
import json
import math
from pathlib import Path

from recbench.analysis.selection import select_experiment
from recbench.tracking.catalog import Catalog
from recbench.tracking.location import tracking_uri
from recbench.tracking.traces import trace_name

FOLDER = Path(__file__).parent / "recorded"
KINDS = ("user_annotation", "cuda_runtime", "cuda_driver", "kernel", "gpu_memcpy", "gpu_memset")
OPERATORS = {"aten::item": 0, "aten::sort": 0, "aten::to": 30, "aten::empty": 30}  # Kept if over these microseconds.


def cut_down(content):
    """Without flows, arguments and most operators, and with nothing that names the machine."""
    spans = [event for event in content["traceEvents"] if event["ph"] == "X"]
    kept = [
        event
        for event in spans
        if event["cat"] in (*KINDS, "python_line", "allocator") or event["dur"] > OPERATORS.get(event["name"], math.inf)
    ]
    origin = min(event["ts"] for event in kept)
    events = [
        {"ph": "X", "cat": event["cat"], "name": event["name"][:160], "pid": 0, "tid": event["tid"]}
        | {"ts": round(event["ts"] - origin, 1), "dur": round(event["dur"], 1)}
        | ({"args": {"correlation": link}} if (link := event.get("args", {}).get("correlation")) else {})
        for event in kept
    ]
    return {"traceEvents": events, "recbench": content["recbench"]}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for group in select_experiment(Catalog(tracking_uri()), "regressions"):
        run = group.ranked[0]
        trace = cut_down(json.loads(gzip.decompress(run.artifacts.fetch(trace_name(0)).read_bytes())))
        (FOLDER / f"{group.name}.trace.json.gz").write_bytes(gzip.compress(json.dumps(trace).encode(), mtime=0))
        run.rows.drop(columns="end_time").to_csv(FOLDER / f"{group.name}.csv", index=False, float_format="%.5g")
