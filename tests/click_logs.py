"""Click logs with a known rule."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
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


def write_day(path, day, ads=50, first=0, rows=600, columns=("label", "dense_price", "dense_age", "ad_id", "site_id")):
    """Even ads are clicked. Each day draws its own rows, so the ads first appear in another order."""
    rng = np.random.default_rng(day)
    ad = rng.integers(first, first + ads, rows)
    frame = pd.DataFrame(
        {
            "label": 1 - ad % 2,
            "dense_price": rng.random(rows),
            "dense_age": 50 * rng.random(rows),
            "ad_id": [f"ad{each}" for each in ad],
            "site_id": rng.integers(100, 103, rows),
        }
    )
    frame[list(columns)].to_csv(path, index=False)
    return frame


def write_quirks(path, seed=0):
    """What is now one id, a bag and a second label, and was not so for checkpoints of format 1."""
    rng, ads = np.random.default_rng(seed), np.array(["", "NULL", "7", "7.0", "True", "true", "x", "y"])
    ad, seen = rng.integers(len(ads), size=600), rng.choice(["1", "1|2", "3|2|1"], 600)
    columns = {"label": ad % 2, "conversion": rng.integers(2, size=600), "ad_id": ads[ad], "seen": seen}
    pd.DataFrame(columns).to_csv(path, index=False)


def write_bags(folder, day, rows, parts=4):
    """A folder of Parquet files, with a plain and a weighted list column. Returns the labels and the logit's parts."""
    rule, rng = np.random.default_rng(0), np.random.default_rng(day)
    columns, logits = {"dense_price": rng.standard_normal(rows)}, {}
    for name, ids in {"tags": 60, "words": 40}.items():
        lengths = rng.integers(0, 6, rows)
        offsets, drawn = np.r_[0, lengths.cumsum()], rng.integers(ids, size=lengths.sum())
        weights = rng.uniform(0, 2, len(drawn)) if name == "words" else np.ones(len(drawn))
        effects = 0.8 * rule.standard_normal(ids)[drawn] * weights
        logits[name] = np.bincount(np.repeat(np.arange(rows), lengths), effects, rows)
        columns[name] = pa.ListArray.from_arrays(offsets, drawn * 1001 + 7)
    columns["word_weights"] = pa.ListArray.from_arrays(offsets, weights)
    labels = (rng.random(rows) < expit(sum(logits.values()))).astype(int)
    table, size = pa.table({"label": labels, **columns}), rows // parts
    Path(folder).mkdir()
    for part in range(parts):
        pq.write_table(table.slice(part * size, size), f"{folder}/part-{part}.parquet")
    return labels, logits
