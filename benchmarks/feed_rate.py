"""Times fresh batches of the shape of MLPerf's DLRM-DCNv2, from the source through the loader to the GPU, if any.

python benchmarks/feed_rate.py [--workers 1 12] [--step-ms 3.3] [--log-batches 200] [--keep FOLDER]
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import deque
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet
import torch

from recbench.data import ClickLog, Distribution, FeatureGroup, RecData, SyntheticClicks
from recbench.data.loader import SlotLoader

SOURCES = {
    "synthetic": "SyntheticClicks, with 214 ids a sample",
    "log": "a cached and shuffled ClickLog of those samples",
    "criteo": "the same with one id for each of the 26 features",
}
BATCH_SIZE, BATCHES_IN_FLIGHT, WARMUP_ROUNDS = 6912, 3, 4
# Each feature's ids, and the size of its bag. The five tables of 40M rows have one GPU's eighth.
FEATURES = [
    *[(5_000_000, 3), (39_060, 2), (17_295, 1), (7_424, 2), (20_265, 6), (3, 1), (7_122, 1), (1_543, 1), (63, 1)],
    *[(5_000_000, 7), (3_067_956, 3), (405_282, 8), (10, 1), (2_209, 6), (11_938, 9), (155, 5), (4, 1), (976, 1)],
    *[(14, 1), (5_000_000, 12), (5_000_000, 100), (5_000_000, 27), (590_152, 10), (12_973, 3), (108, 1), (36, 1)],
]


def synthetic(multi_hot: bool = True) -> SyntheticClicks:
    features = {
        f"c{number}": FeatureGroup(
            Distribution(count - 1, exponent=1.05, tail="truncate"), Distribution(size, size) if multi_hot else None
        )
        for number, (count, size) in enumerate(FEATURES)
    }
    return SyntheticClicks(features, batch_size=BATCH_SIZE)


def made_up_log(folder: Path, name: str, batches: int) -> ClickLog:
    """A file that is there already is used again, and so is its cache."""
    path, source = folder / f"{name}-{batches}.parquet", synthetic(multi_hot=name == "log")
    if not path.exists():
        unfinished = path.with_suffix(".part")
        with pyarrow.parquet.ParquetWriter(unfinished, table_of(source, 0).schema, use_dictionary=False) as file:
            for index in range(batches):
                file.write_table(table_of(source, index))
        unfinished.rename(path)
    return ClickLog(str(path), val_share=0, test_share=0, batch_size=BATCH_SIZE)


def table_of(source: SyntheticClicks, index: int) -> pa.Table:
    batch = source.batch("train", 0, index)
    columns = {"label": batch.labels.numpy().astype(np.int8)}
    columns |= {f"dense_{number}": values for number, values in enumerate(batch.dense.numpy().T)}
    for name, bag in batch.ids.to_dict().items():
        ids = bag.values().int().numpy()
        columns[name] = ids if len(ids) == BATCH_SIZE else pa.ListArray.from_arrays(bag.offsets().numpy(), ids)
    return pa.table(columns)


def workers_cpu_seconds() -> float:
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def measure(data: RecData, workers: int, batches: int, step_ms: float, device: torch.device) -> list[float]:
    """Takes batches as a pipeline does. A short log's epochs follow each other without a break, like one long one."""
    warmup, on_gpu = WARMUP_ROUNDS * workers, device.type == "cuda"
    positions = [divmod(number, data.batch_count("train")) for number in range(2 * warmup + batches)]
    dataset = data.train_dataloader().dataset
    dataset.pin_for = device if on_gpu else None
    loader = iter(SlotLoader(dataset, None, sampler=positions, num_workers=workers, multiprocessing_context="fork"))
    stream, held = torch.cuda.Stream() if on_gpu else nullcontext(), deque(maxlen=BATCHES_IN_FLIGHT)

    def step() -> tuple[float, float]:
        """The seconds that it took to get the batch, and the CPU seconds of the pretended training."""
        started = time.perf_counter()
        batch = next(loader)
        with stream:
            held.append(batch.to(device, non_blocking=True))
        if on_gpu:
            held[-1].record_stream(torch.cuda.current_stream())
        del batch
        taken, cpu = time.perf_counter() - started, time.thread_time()
        while time.perf_counter() < started + step_ms / 1000:
            pass
        return taken, time.thread_time() - cpu

    for _ in range(warmup):
        step()
    theirs, own, started = workers_cpu_seconds(), time.process_time(), time.perf_counter()
    taken, trained = zip(*(step() for _ in range(batches)), strict=True)
    if on_gpu:
        stream.synchronize()
    wall, own = time.perf_counter() - started, time.process_time() - own - sum(trained)
    seconds = [(workers_cpu_seconds() - theirs) / batches, own / batches, statistics.median(taken)]
    return [batches / wall, *(1000 * each for each in seconds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    described = "\n".join(f"{name}: {text}" for name, text in SOURCES.items())
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=["synthetic", "log"], help=described)
    parser.add_argument("--workers", type=int, nargs="+", default=[max(len(os.sched_getaffinity(0)) - 4, 1)])
    parser.add_argument("--batches", type=int, default=300, help="how many to time")
    parser.add_argument("--step-ms", type=float, default=0, help="keep the GIL busy until a step has taken this long")
    parser.add_argument("--log-batches", type=int, default=8, help="the length of the made-up log")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the log there, and cache it as any other")
    args = parser.parse_args()
    if min(args.batches, args.log_batches, *args.workers) < 1:
        parser.error("--workers, --batches and --log-batches must be at least 1.")

    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    print(f"To {device}. Times are for a batch, and the last is the median of `next` and `to`, with any wait.\n")
    print("| Source | Workers | Batches a second | Worker's CPU ms | Consumer's CPU ms | Consumer's ms |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        if not args.keep:
            os.environ["RECBENCH_CACHE_DIR"] = scratch
        (folder := args.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for name in args.sources:
            data = synthetic() if name == "synthetic" else made_up_log(folder, name, args.log_batches)
            data.match_model("fit", {}, None, False)  # So that the ids are checked, as in training.
            for workers in args.workers:
                rate, worker, own, taken = measure(data, workers, args.batches, args.step_ms, device)
                print(f"| {name} | {workers} | {rate:.0f} | {worker:.1f} | {own:.2f} | {taken:.2f} |", flush=True)
    if args.keep:
        print("\nKept:", *sorted(args.keep.glob("*.parquet")))


if __name__ == "__main__":
    main()
