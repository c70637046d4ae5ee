"""What each column of a step record, and each metric of a run, means: its label, unit, reduction and direction."""

import re
from dataclasses import dataclass, replace
from typing import Literal

Reduction = Literal["max", "min", "sum", "mean"]


@dataclass(frozen=True)
class Column:
    label: str
    unit: str = ""
    over_ranks: Reduction | None = None
    """How the ranks' values of one step become one. None for what is worked out for all ranks together."""
    more_is_better: bool | None = False
    """None if neither way is better, or if the name does not tell."""
    format: str = ",.2f"
    short_label: str | None = None
    """For narrow tables."""
    traced_only: bool = False
    """Whether it comes from the traced steps, which every other statistic leaves out."""
    occasional: bool = False
    """Whether a step without it spent no time on it. Its mean is then over all steps, so that the phases add up."""


def _time(label: str, short_label: str | None = None) -> Column:
    return Column(label, "ms", "max", short_label=short_label)


def _memory(label: str, short_label: str | None = None) -> Column:
    return Column(label, "GiB", "max", short_label=short_label)


def _count(label: str, over_ranks: Reduction = "sum", unit: str = "") -> Column:
    return Column(label, unit, over_ranks, format=",.0f")


def _size(label: str) -> Column:
    return replace(_count(label), more_is_better=None)


THROTTLE_REASONS = {
    "power": "its power limit",
    "setting": "a lowered limit of its power or clock",
    "thermal": "heat",
    "hardware": "a fault of its hardware or power supply",
}

_INDEX = {
    "rank": Column("Rank", format=".0f"),
    "step": Column("Step", format=",.0f"),
    "warmup": _count("Warm-up", "max"),
    "traced": _count("Traced", "max"),
    "loss_not_finite": _count("Loss not finite", "max"),
    "end_time": Column("End", "s", "max"),
}
_EVENTS = {
    "compiles": _count("Compiles", "max"),
    "malloc_retries": _count("Retries", "max"),
    "device_mallocs": _count("Driver allocations", "max"),
}
_MEASURED = {
    "step_ms": _time("Step"),
    "wall_ms": _time("Wall clock"),
    "gpu_ms": _time("GPU"),
    "gpu_busy_ms": Column("GPU busy", "ms", "max", traced_only=True),
    "cpu_ms": _time("CPU"),
    "gc_ms": _time("Garbage collection"),
    "compile_ms": _time("Compiling"),
    "forward_ms": _time("Forward"),
    "backward_ms": _time("Backward"),
    "optimizer_ms": Column("Optimizer", "ms", "max", occasional=True),
    "gpu_alloc_gib": _memory("GPU allocated", "GPU"),
    "gpu_reserved_gib": _memory("GPU reserved"),
    "gpu_used_gib": _memory("GPU used"),
    "rss_gib": _memory("Host memory", "Host"),
    **_EVENTS,
}
# A program may report these itself, from a sampler of its own. Its values then stand.
_OF_THE_MACHINE = {
    "cpu_wait_ms": _time("Core wait"),
    "gpu_power_w": Column("GPU power", "W", "sum", format=",.0f"),
    "gpu_clock_mhz": Column("GPU clock", "MHz", "min", more_is_better=True, format=",.0f"),
    **{f"throttled/{reason}": Column(f"Throttled, {reason}", "", "max", format=".0%") for reason in THROTTLE_REASONS},
}
_REPORTED = {
    "loss": Column("Loss", "", "mean", format=".4f"),
    "dense_lr": Column("Dense learning rate", "", "max", more_is_better=None, format=".3g"),
    "table_lr": Column("Tables' learning rate", "", "max", more_is_better=None, format=".3g"),
    "samples": _size("Samples"),
    "tokens": _size("Tokens"),
    "flops": Column("Work", "FLOPs", "sum", more_is_better=None, format=".3g"),
    "data_ms": Column("Data wait", "ms", "max", occasional=True),
    "comm_wait_ms": _time("Collective wait"),
    "imbalance_before": Column("Imbalance before", "", "max", format=".3f"),
    "imbalance_after": Column("Imbalance after", "", "max", format=".3f"),
    "balance_cpu_ms": _time("Balancing"),
    "balance_wait_ms": _time("Balancer wait"),
    "gpu_idle_share": Column("GPU idle", "", "sum", format=".1%"),  # Measured on one rank only.
    "lookup_ms": _time("Lookup"),
    "lookup_forward_ms": _time("Lookup forward", "Fwd"),
    "lookup_backward_ms": _time("Lookup backward", "Bwd"),
    "comm_alone_ms": _time("Exchange alone"),
    "compute_alone_ms": _time("Compute alone"),
    "together_ms": _time("Together"),
    "hidden_share": Column("Hidden", "", "min", more_is_better=True, format="z.0%"),
}
_DERIVED = {
    "cache_hit_rate": Column("Cache hits", more_is_better=True, format=".1%"),
    "samples_per_s": Column("Samples/s", more_is_better=True, format=",.0f"),
    "tokens_per_s": Column("Tokens/s", more_is_better=True, format=",.0f"),
    "tflops": Column("TFLOPS", more_is_better=True, format=".3g"),
    "mfu": Column("MFU", more_is_better=True, format=".1%"),
    "joules_per_sample": Column("Joules/sample", format=".3g"),
    **{f"throttled_share/{reason}": Column(f"Throttled, {reason}", format=".0%") for reason in THROTTLE_REASONS},
    "timed/step_ms": Column("Timed step", "ms"),
    "train/loss": Column("Training loss", format=".4f"),
    "plan/hbm_gib": Column("Planned GPU tables", "GiB"),
    "plan/host_gib": Column("Planned host tables", "GiB"),
    "plan/ms": Column("Planned lookups", "ms"),
    "plan/hbm_imbalance": Column("Planned GPU imbalance", format=".3f"),
    "plan/host_imbalance": Column("Planned host imbalance", format=".3f"),
    "plan/ms_imbalance": Column("Planned lookup imbalance", format=".3f"),
}
_QUALITY = {
    "loss": Column("Loss", format=".4f"),
    "auc": Column("AUC", more_is_better=True, format=".3f"),
    "ne": Column("NE", format=".3f"),
    "item_mean_auc": Column("Item-mean AUC", more_is_better=True, format=".3f"),
    "hr_at_10": Column("HR@10", more_is_better=True, format=".3f"),
    "ndcg_at_10": Column("NDCG@10", more_is_better=True, format=".3f"),
}
COLUMNS = {
    **_INDEX,
    **_MEASURED,
    **_OF_THE_MACHINE,
    **_REPORTED,
    **_DERIVED,
    **{f"val/{name}": each for name, each in _QUALITY.items()},
    **{f"val/best_{name}": replace(each, label=f"Best {each.label}") for name, each in _QUALITY.items()},
    "val/best_step": Column("Best step", more_is_better=None, format=",.0f"),
    # Papers give test figures to four places.
    **{f"test/{name}": replace(each, label=f"Test {each.label}", format=".4f") for name, each in _QUALITY.items()},
}

_OF_A_TABLE = {
    "bytes_looked_up": _count("Looked up", unit="bytes"),
    "bytes_moved": _count("Moved", unit="bytes"),
    "rows_touched": _count("Rows touched"),
    "rows_held": _size("Rows held"),
    "capacity": _size("Capacity"),
    "inserts": _count("Inserts"),
    "evictions": _count("Evictions"),
    "cache_hits": Column("Hits", "", "sum", more_is_better=True, format=",.0f"),
    "cache_misses": _count("Misses"),
    "occupancy": Column("Occupancy", more_is_better=None, format=".1%"),
    "hit_rate": _DERIVED["cache_hit_rate"],
}
_OF_A_SIZE = {
    "latency_ms": _time("Latency"),
    "algbw_gb_per_s": Column("algbw", "GB/s", "min", more_is_better=True),
    "busbw_gb_per_s": Column("busbw", "GB/s", "min", more_is_better=True),
    "bytes": _count("Buffer", unit="bytes"),
}
_HOPS = {"fwd_q": "Q", "fwd_kv": "KV", "fwd_out": "Output"}
_HOPS |= {"bwd_dqol": "dO/Q/O/LSE", "bwd_dq": "dQ", "bwd_kv": "KV", "bwd_dkv": "dKV"}
_OF_A_SPLIT = {
    **dict.fromkeys(["forward_ms", "backward_ms"], _time("Overlapped pass")),
    **dict.fromkeys(["fwd_comp_ms", "bwd_comp_ms"], _time("Block")),
    **dict.fromkeys(["fwd_bytes", "bwd_bytes"], _count("Sent", unit="bytes")),
    **{f"{hop}_comm_ms": _time(label) for hop, label in _HOPS.items()},
    **{f"{hop}_bytes": _count(label, unit="bytes") for hop, label in _HOPS.items()},
}
_PASSES = {
    "forward_ms": _time("Forward"),
    "backward_ms": _time("Backward"),
    "both_ms": _time("Both passes"),
    "out_of_memory": _count("Out of memory"),
    "refused": _count("Refused"),
}
_OF_A_SHAPE = {
    **_PASSES,
    **{f"yardstick_{name}": replace(each, label=f"{each.label}, SDPA") for name, each in _PASSES.items()},
    "activation_gib": _memory("Kept"),
}
FAMILIES = {
    "table": (r"table/.+", _OF_A_TABLE),
    "size": (r"\d+[KMG]?i?B", _OF_A_SIZE),
    "split": (r"\d+x\d+", _OF_A_SPLIT),
    "shape": (r"b\d+-t\d+-h\d+-d\d+(?:-z[\d.]+)?", _OF_A_SHAPE),
}
"""Columns named `PREFIX/column`, as in `table/item/inserts` or `1MiB/latency_ms`: the prefix's pattern, and theirs."""

INDEX_COLUMNS = tuple(_INDEX)
EVENT_COLUMNS = tuple(_EVENTS)
MEASURED_COLUMNS = tuple(_MEASURED)
"""What the recorder measures itself, so that no one may report it."""

QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}

HEADLINE_METRICS = (
    *("step_ms.mean", "gpu_ms.p90", "cpu_ms.p90", "samples_per_s"),
    *("gpu_alloc_gib.max", "gpu_reserved_gib.max", "gpu_used_gib.max"),
    *("malloc_retries.p50", "malloc_retries.p90", "malloc_retries.max"),
    *("plan/hbm_gib", "plan/host_gib", "cache_hit_rate.mean", "lookup_ms.mean"),
    *("rss_gib.max", "tflops", "mfu", "val/auc", "val/hr_at_10", "val/ndcg_at_10"),
)
"""What MLflow's run list shows, in this order."""

TIMED_STEPS_SERIES = "step/timed/step_ms"
"""`step/step_ms` without the warm-up and the traced steps, which flatten a chart of it."""

_RATE = r"_per_s$|^tflops$|^mfu$"
_SPLIT = r"val|valid|validation|eval|test"
# Whole words. The shortest mean quality only in the name of an evaluation.
_MORE_QUALITY = (
    r"g?auc|auroc|aucpr|auprc|accuracy|recall|precision|f1|mrr|n?dcg|hr_at|hits?_at"
    rf"|^({_SPLIT}|train)[^a-z](.*[^a-z])?(acc|hr|map|r2)"
)
_LESS_QUALITY = rf"(log)?loss|r?mse|mae|mape|nll|perplexity|error|cross_entropy|^({_SPLIT}|train)[^a-z](.*[^a-z])?ne"
_MORE_ELSE, _LESS_ELSE = r"hidden_share|hit_?rate|cache_hits|throughput", r"latency|bytes|seconds"
_UNDIRECTED = r"std|var|variance|gap|diff|delta|drop|gain|reduction|scale|weight|count|neg|negative"


def known_column(name: str) -> Column | None:
    """None for a name that recbench does not record itself."""
    prefix, _, last = name.rpartition("/")
    in_families = (own[last] for pattern, own in FAMILIES.values() if last in own and re.fullmatch(pattern, prefix))
    return COLUMNS.get(name) or next(in_families, None)


def users_column(name: str) -> Column:
    """The one rule for what users report and log, which has only its name to go by."""
    unit = "ms" if name.endswith("_ms") else "GiB" if name.endswith("_gib") else ""
    over_ranks: Reduction = "max" if unit else "min" if name.endswith(("bw_gb_per_s", "hidden_share")) else "sum"
    return Column(name, unit, over_ranks, more_is_better=False if unit else _direction(name), format=".4g")


def _direction(name: str) -> bool | None:
    if re.search(_RATE, name):
        return True
    more, less = _has_word(name, _MORE_QUALITY, _MORE_ELSE), _has_word(name, _LESS_QUALITY, _LESS_ELSE)
    return None if more == less or _has_word(name, _UNDIRECTED) else more


def _has_word(name: str, *patterns: str) -> bool:
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", name).lower()
    return bool(re.search(rf"(?<![a-z])({'|'.join(patterns)})(?![a-z])", words))


def is_speed(name: str) -> bool:
    """Whether a change in it is slower or faster, and not just worse or better."""
    return column(name).unit == "ms" or bool(re.search(_RATE, name))


def is_quality(name: str) -> bool:
    """Whether it tells how good the model is."""
    return not is_speed(name) and _has_word(name, _MORE_QUALITY, _LESS_QUALITY, rf"^({_SPLIT})")


def column(name: str) -> Column:
    return known_column(name) or users_column(name)


def reduction(name: str) -> Reduction | None:
    """Over the ranks. A derived name, such as `tflops`, is in a step record only if a user has reported it."""
    return column(name).over_ranks or users_column(name).over_ranks


def prefixes(family: str, names: list[str]) -> list[str]:
    """The tables, sizes, splits or shapes that have columns among `names`, in their order."""
    pattern, own = FAMILIES[family]
    parts = (name.rpartition("/") for name in names)
    return list(dict.fromkeys(prefix for prefix, _, last in parts if last in own and re.fullmatch(pattern, prefix)))


def split_statistic(metric: str) -> tuple[str, str]:
    """`cpu_ms.p90` is a column and a statistic of it. A bare name stands for its mean."""
    name, _, statistic = metric.rpartition(".")
    return (name, statistic) if statistic == "mean" or statistic in QUANTILES else (metric, "mean")


def heading(metric: str, short: bool = False) -> str:
    """As in `GPU P90 ms`. Memory is always given at its peak, so that goes unsaid."""
    name, statistic = split_statistic(metric)
    found = column(name)
    implied = statistic == ("max" if found.unit == "GiB" else "mean") or name == metric
    said = "" if implied else "max" if statistic == "max" else statistic.upper()
    return " ".join(filter(None, [(short and found.short_label) or found.label, said, found.unit]))


def formatted(metric: str, value: float) -> str:
    return format(value, column(split_statistic(metric)[0]).format)
