"""The tables of the benchmarks that sweep within a run. Their columns are named `POINT/column`."""

import re
from collections.abc import Iterator

from recbench.analysis.output.tables import ABSENT, Cell, Section, Table, number
from recbench.analysis.runsets import RunSet
from recbench.analysis.splits import TRANSFERS, Split, best_split, transfer_ms

_COLLECTIVE_COLUMNS = ("latency_ms", "bytes", "algbw_gb_per_s", "busbw_gb_per_s")
_OVERLAP_COLUMNS = {"comm_alone_ms": "Exchange alone ms", "compute_alone_ms": "Compute alone ms"}
_OVERLAP_COLUMNS |= {"together_ms": "Together ms"}
_HOP_HEADERS = {"q": "Q", "kv": "KV", "out": "Output", "dqol": "dO/Q/O/LSE", "dq": "dQ", "dkv": "dKV"}


def sections(groups: list[RunSet]) -> list[Section]:
    ranked = [group for group in groups if group.ranked]
    return [_collectives(ranked), _overlaps(ranked), *(part for group in ranked for part in _splits(group))]


def best_splits(group: RunSet) -> dict[str, Split]:
    """By pass. Empty unless the runs are of the ring attention benchmark."""
    profile = _ring_profile(group) if group.ranked else {}
    return {direction: best for direction in TRANSFERS if (best := best_split(direction, profile))}


def _collectives(groups: list[RunSet]) -> Section:
    rows = []
    for group in groups:
        for size in _points(group, r"(\d+[KMG]?i?B)/busbw_gb_per_s"):
            latency, sent, algorithm, bus = (group.figure(f"{size}/{column}") for column in _COLLECTIVE_COLUMNS)
            if latency and sent and algorithm and bus is not None:
                # From the mean time, as nccl-tests has it. The mean of the steps' rates would be higher.
                rate = sent / len(group.ranked[0].ranks) / latency / 1e6
                figures = latency, rate, rate * bus / algorithm
                rows.append([Cell(group.name), Cell(size), *(Cell(number(figure)) for figure in figures)])
    table = Table(["Variant", "Size", "Latency ms", "algbw GB/s", "busbw GB/s"], rows, frozenset(range(1, 5)))
    return Section("Collectives", table, "The latency is the slowest rank's mean. A GB is 10⁹ bytes.")


def _overlaps(groups: list[RunSet]) -> Section:
    rows = []
    for group in groups:
        exchange, compute, together = times = [group.figure(column) for column in _OVERLAP_COLUMNS]
        if exchange and compute and together:
            hidden = (exchange + compute - together) / exchange
            rows.append([Cell(group.name), *(Cell(number(ms)) for ms in times), Cell(f"{hidden:z.0%}")])
    table = Table(["Variant", *_OVERLAP_COLUMNS.values(), "Hidden"], rows, frozenset(range(1, 5)))
    note = (
        "Hidden is the time saved by running the two together, over the exchange's. Noise can take it past 0 or 100%."
    )
    return Section("Overlap", table, note)


def _splits(group: RunSet) -> Iterator[Section]:
    profile = _ring_profile(group)
    for direction, best in best_splits(group).items():
        hops = [column for ring in TRANSFERS[direction] for column in ring]
        short = hops[0].partition("_")[0]
        rows = []
        for split, times in profile.items():
            figures = [times.get(column) for column in (f"{short}_comp_ms", *hops)]
            figures += [transfer_ms(direction, split, times), times.get(f"{direction}_ms")]
            sent = group.figure(f"{split[0]}x{split[1]}/{short}_bytes")
            mib = ABSENT if sent is None else number(sent / len(group.ranked[0].ranks) / 2**20)
            name = Cell("{}×{}".format(*split), "good" * (split == best))
            rows.append([name, *(Cell(number(ms)) for ms in figures), Cell(mib)])
        headers = ["Split", "Block", *(_HOP_HEADERS[column.split("_")[1]] for column in hops)]
        headers += ["All hops", "Overlapped pass", "MiB a rank"]
        note = (
            f"The best {direction} split of {group.name} is {best[0]}×{best[1]}, whose hops take least in all. "
            "Times are the slowest rank's, in ms. A block and a hop are each timed alone."
        )
        yield Section(f"{group.name}, {direction}", Table(headers, rows, frozenset(range(1, len(headers)))), note)


def _ring_profile(group: RunSet) -> dict[Split, dict[str, float]]:
    profile = {}
    for point in _points(group, r"(\d+x\d+)/fwd_comp_ms"):
        a, b = map(int, point.split("x"))
        times = {column: group.figure(f"{point}/{column}") for column in _points(group, rf"{point}/(\w+_ms)")}
        profile[a, b] = {column: ms for column, ms in times.items() if ms is not None}
    return profile


def _points(group: RunSet, pattern: str) -> list[str]:
    return [found[1] for column in group.ranked[0].steps if (found := re.fullmatch(pattern, column))]
