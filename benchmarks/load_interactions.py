"""Times the reading of interaction logs, each in a fresh process with an empty cache, and then from the cache.

python benchmarks/load_interactions.py [--rows 2000000 20000000] [--kinds csv strings]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

KINDS = {
    "csv": "MovieLens's ratings.csv, with its rows in random order",
    "dat": "MovieLens's ratings.dat",
    "gzip": "ratings.csv in gzip",
    "strings": "quoted ids of 36 characters",
    "dates": "quoted ids of 36 characters, and ISO 8601 dates",
    "parquet": "Parquet with ids of 36 characters, and timestamps",
    "csv-parts": "a folder of 200 parts, each like the kind csv",
    "parquet-parts": "a folder of 200 parts of Parquet, with integers for ids, in Hive partitions",
    "parquet-string-parts": "the same, with ids of 36 characters and timestamps",
    "jsonl": "JSON Lines in zstd",
}
DEFAULT_KINDS = ["csv", "dat", "gzip", "strings", "dates", "parquet"]
ROWS_A_USER, ROWS_AN_ITEM, BLOCK_ROWS = 20, 40, 500_000
PARTS, PARTS_A_PARTITION = 200, 10

READ = """
import json, sys, time
from pathlib import Path
from recbench.data.files import read_interactions
start = time.perf_counter()
rows = len(read_interactions(Path(sys.argv[1])).items)
read = time.perf_counter() - start
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(json.dumps({"rows": rows, "read": read, "cpu": time.process_time(), "peak": int(peak) * 1024}))
"""


def blocks(kind: str, rows: int, block_rows: int = BLOCK_ROWS) -> Iterator[pa.Table]:
    random = np.random.default_rng(0)
    users, items = (np.arange(max(1, rows // each)) for each in (ROWS_A_USER, ROWS_AN_ITEM))
    if kind in ("strings", "dates", "parquet", "parquet-string-parts"):
        users, items = ([random.bytes(18).hex() for _ in ids] for ids in (users, items))
    has_dates = kind in ("dates", "parquet", "parquet-string-parts")
    users, items = pa.array(users), pa.array(items)
    for start in range(0, rows, block_rows):
        count = min(block_rows, rows - start)
        times = pa.array(random.integers(800_000_000, 1_700_000_000, count))
        yield pa.table(
            {
                "userId": users.take(random.integers(len(users), size=count)),
                "movieId": items.take((random.random(count) ** 3 * len(items)).astype(int)),
                "rating": random.integers(1, 6, count),
                "timestamp": times.cast(pa.timestamp("s")) if has_dates else times,
            }
        )


def write_parts(folder: Path, kind: str, rows: int) -> None:
    for index, block in enumerate(blocks(kind, rows, -(-rows // PARTS))):
        partition = folder if kind == "csv-parts" else folder / f"shard={index // PARTS_A_PARTITION}"
        partition.mkdir(parents=True, exist_ok=True)
        if kind == "csv-parts":
            pyarrow.csv.write_csv(block, partition / f"part-{index}.csv")
        else:
            pyarrow.parquet.write_table(block, partition / f"part-{index}.parquet")


def write(path: Path, kind: str, rows: int) -> None:
    if kind == "jsonl":
        with pa.output_stream(path, compression="zstd") as file:
            for block in blocks(kind, rows):
                file.write(block.to_pandas().to_json(orient="records", lines=True).encode())
        return
    if kind == "parquet":
        with pyarrow.parquet.ParquetWriter(path, next(blocks(kind, 1)).schema) as writer:
            for block in blocks(kind, rows):
                writer.write_table(block)
        return
    with pa.output_stream(path, compression="gzip" if kind == "gzip" else None) as file:
        for index, block in enumerate(blocks(kind, rows)):
            if kind == "dat":
                block = pa.table([pc.binary_join_element_wise(*(each.cast(pa.string()) for each in block), "::")], [""])
            quoting = "none" if kind == "dat" else "needed"
            options = pyarrow.csv.WriteOptions(include_header=index == 0 and kind != "dat", quoting_style=quoting)
            pyarrow.csv.write_csv(block, file, options)


def read(path: Path, cache: Path) -> dict[str, float]:
    environment = os.environ | {"RECBENCH_CACHE_DIR": str(cache)}
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", READ, path], env=environment)
    return json.loads(output) | {"wall": time.perf_counter() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000_000, 20_000_000])
    described = "\n".join(f"{kind}: {text}" for kind, text in KINDS.items())
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=DEFAULT_KINDS, help=described)
    args = parser.parse_args()

    print("| Kind | Rows | File MB | Process s | CPU s | Reading s | Peak GB | From the cache s |\n" + "|---" * 8 + "|")
    for kind in args.kinds:
        for rows in args.rows:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / "log"
                (write_parts if kind.endswith("parts") else write)(path, kind, rows)
                size = sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())
                cold, warm = (read(path, Path(folder) / "cache") for _ in range(2))
                if cold["rows"] != rows:
                    sys.exit(f"{kind}: read {cold['rows']} of {rows} rows.")
                print(
                    f"| {kind} | {rows:,} | {size / 1e6:,.0f} | {cold['wall']:.1f} | {cold['cpu']:.1f} "
                    f"| {cold['read']:.1f} | {cold['peak'] / 1e9:.2f} | {warm['read']:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
