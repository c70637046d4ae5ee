"""Sets a run's sharding plan beside the memory that the run was measured to use."""

import json
from pathlib import Path

import pandas as pd

from recbench.tracking.disk import write_whole

_MEASURED = {"gpu_alloc_gib": "measured_gpu_alloc_gib", "rss_gib": "measured_rss_gib"}


def complete_plan(artifacts: Path, rows: pd.DataFrame) -> dict[str, float]:
    """Adds each rank's peaks to `sharding_plan.json`, if the run has one. Returns the plan's figures as metrics."""
    path = artifacts / "sharding_plan.json"
    plan = json.loads(path.read_text()) if path.exists() else None
    if not isinstance(plan, dict) or not {"ranks", "imbalance"} <= plan.keys():
        return {}
    for planned in plan["ranks"]:
        peaks = rows[rows["rank"] == planned["rank"]].filter(_MEASURED).max().dropna()
        planned |= {_MEASURED[column]: round(peak, 3) for column, peak in peaks.items()}
    write_whole(path, json.dumps(plan, indent=2))
    largest = {f"plan/{name}": max(planned[name] for planned in plan["ranks"]) for name in plan["imbalance"]}
    return largest | {f"plan/{name.partition('_')[0]}_imbalance": value for name, value in plan["imbalance"].items()}
