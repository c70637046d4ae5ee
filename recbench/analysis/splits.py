"""The best a×b split of tiled ring attention, from the times of its hops.

`python -m recbench.analysis.splits FILE` applies the rule to a CSV file with a line for each split.
"""

import argparse
import csv
import math
import re
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from recbench.errors import UsageError

Split = tuple[int, int]
HopTimes = Mapping[str, float]
"""The milliseconds of one hop of each transfer."""

# The transfers of each pass: those that go round the a ranks, and those that go round the b.
TRANSFERS = {
    "forward": (("fwd_q_comm_ms", "fwd_out_comm_ms"), ("fwd_kv_comm_ms",)),
    "backward": (("bwd_dqol_comm_ms", "bwd_dq_comm_ms"), ("bwd_kv_comm_ms", "bwd_dkv_comm_ms")),
}
_HOP_COLUMNS = [column for rings in TRANSFERS.values() for ring in rings for column in ring]


def transfer_ms(direction: str, split: Split, hops: HopTimes) -> float | None:
    """All the hops of one pass, end to end. None if the time of one is missing."""
    counts = {column: size - 1 for size, ring in zip(split, TRANSFERS[direction], strict=True) for column in ring}
    if any(count and column not in hops for column, count in counts.items()):
        return None
    return sum(count * hops[column] for column, count in counts.items() if count)


def best_split(direction: str, profile: Mapping[Split, HopTimes]) -> Split | None:
    """Every split computes a·b blocks of one size, so the best is the one whose transfers take least."""
    times = {split: ms for split, hops in profile.items() if (ms := transfer_ms(direction, split, hops)) is not None}
    return min(times, key=times.__getitem__, default=None)


def read_profile(path: Path) -> dict[Split, HopTimes]:
    try:
        # With header=None, pandas neither renames a repeated column nor takes surplus cells for an index.
        table = pd.read_csv(
            path,
            sep=None,
            engine="python",
            encoding="utf-8-sig",
            header=None,
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
        )
    except (OSError, ValueError, csv.Error) as error:
        raise UsageError(f"Cannot read {path} as a CSV file in UTF-8: {error}.") from None
    lines = table.fillna("").map(lambda cell: cell.strip().lower()).to_numpy().tolist()
    first = next((at for at, cells in enumerate(lines) if {"a", "b"} <= set(cells)), None)  # Below any title.
    if first is None or any(lines[first].count(column) > 1 for column in ("a", "b", *_HOP_COLUMNS)):
        raise UsageError(f"{path} needs a header with a, b and the hops, each once: {', '.join(_HOP_COLUMNS)}.")

    profile: dict[Split, HopTimes] = {}
    for number, cells in enumerate(lines[first + 1 :], start=first + 2):
        if any(cells):
            try:
                split, hops = _parse_line(dict(zip(lines[first], cells, strict=True)))
                if split in profile or math.prod(split) != math.prod(next(iter(profile), split)):
                    raise ValueError("each line must be another split of the same number of ranks")
            except ValueError as error:
                raise UsageError(f"{path}, line {number}: {error}.") from None
            profile[split] = hops
    return profile


def _parse_line(cells: dict[str, str]) -> tuple[Split, HopTimes]:
    if not all(re.fullmatch(r"[1-9]\d*", cells[side]) for side in "ab"):
        raise ValueError("a and b must be whole numbers above 0")
    hops = {column: float(cells[column]) for column in _HOP_COLUMNS if cells.get(column)}
    if not all(0 <= ms < math.inf for ms in hops.values()):
        raise ValueError("a time must be a number of at least 0")
    return (int(cells["a"]), int(cells["b"])), hops


def main() -> None:
    parser = argparse.ArgumentParser(description="Name the best split of ring attention, from the times of its hops.")
    parser.add_argument("file", type=Path, help=f"a CSV file with the columns a, b, {', '.join(_HOP_COLUMNS)}")
    try:
        profile = read_profile(parser.parse_args().file)
    except UsageError as error:
        parser.error(str(error))
    bests = {direction: best_split(direction, profile) for direction in TRANSFERS}
    if not any(bests.values()):
        parser.error(f"No split has the times of all its hops: {', '.join(_HOP_COLUMNS)}.")
    for direction, best in bests.items():
        for split, hops in sorted(profile.items()):
            ms = transfer_ms(direction, split, hops)
            figure = "a time is missing" if ms is None else f"{ms:10,.1f} ms of transfers"
            print(f"{direction:9}{split[0]:>4}×{split[1]:<4}{figure}{'  best' * (split == best)}")


if __name__ == "__main__":
    main()
