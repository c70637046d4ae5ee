"""Click logs with a known rule."""

import numpy as np
import pandas as pd
from scipy.special import expit

IDS = {"site": 200, "segment": 20, "ad": 20, "noise": 500}


def write_ruled_clicks(path, rows):
    """Returns the labels, and each row's logit in its parts: of the counts, of the site, and of segment with ad."""
    rng = np.random.default_rng(0)
    counts = np.floor(rng.lognormal(2, 1, (rows, 2)))
    counts[rng.random(rows) < 0.2, 1] = np.nan
    ids = {name: rng.integers(count, size=rows) for name, count in IDS.items()}
    tastes, traits = (each - each.mean(axis=0) for each in rng.standard_normal((2, 20, 2)))  # Neither tells alone.
    parts = {
        "dense": np.log1p(np.nan_to_num(counts)) @ [0.9, -0.6] - 2,
        "id": rng.standard_normal(IDS["site"])[ids["site"]],
        "pair": 0.8 * (tastes[ids["segment"]] * traits[ids["ad"]]).sum(axis=1),
    }
    labels = (rng.random(rows) < expit(sum(parts.values()))).astype(int)
    columns = {name: np.char.add(f"{name}-", values.astype(str)) for name, values in ids.items()}
    pd.DataFrame({"label": labels, "views": counts[:, 0], "age": counts[:, 1], **columns}).to_csv(path, index=False)
    return labels, parts
