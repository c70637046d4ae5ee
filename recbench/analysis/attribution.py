"""Charges each kernel of a trace to a module or table and to a kind. On a CPU, operators stand in for kernels.

A kernel belongs to whatever its thread was inside when it launched it. In the backward pass that is an autograd node,
which belongs to the module that made it.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from recbench.counts import LOOKUP, MAPPING, UPDATE, Count
from recbench.tracking import intervals, operators
from recbench.tracking.traces import ANNOTATION, STEP_PREFIX, Trace, short_name, spans_of

NO_MODULE, GRAPH = "outside any module", "CUDA graph"
COMMUNICATION, BUS_COPY = "communication", "copies over the bus"
ID_WEIGHTS, UNREAD_ID_WEIGHTS = "gradient of per-id weights", "unread gradient of per-id weights"

_NODE = "autograd::engine::evaluate_function: "
_NO_PLACE = re.compile(rf"{STEP_PREFIX}|Optimizer\.step|(## )?(forward|backward)\b")
_KERNEL_KINDS = {
    "(?<!fb)gemm|nvjet|cutlass|xmma|splitKreduce|triton_tem_": operators.PRODUCT,
    r"CatArray|^Memcpy DtoD|^Memset|^mem(cpy|set)\d": operators.COPY,
    "elementwise_kernel|triton_poi_|multi_tensor_apply": operators.ELEMENTWISE,
    "reduce_kernel|triton_(red|per)_": operators.REDUCTION,
    "RadixSort": operators.SORTING,
    # The row stores', for a graph's replay, in which they cannot say so themselves.
    "^_(pool|gather)$": LOOKUP,
    "^_(update|sum_chunks)$": UPDATE,
    "^_(locate|claim|resolve|touch|choose|conclude|(un)?link|initialize|(number|count)_(bags|groups))$": MAPPING,
}
_TABLES_NAMED = 3


class Charge(NamedTuple):
    place: str
    kind: str
    backward: bool
    call: object = None
    """The kernels of one call share it, and its count."""
    work: Count | None = None
    is_kind: bool = True
    """Otherwise the kind is not known, and is the name of the operator or the kernel."""


def attribute(trace: Trace) -> pd.DataFrame:
    """The traced steps' device work, or their operators with the time that is their own, and each one's `Charge`."""
    work = trace.device_work if trace.on_gpu else trace.operators
    work = work[work["step"] >= 0]
    threads, times = (work["launcher"], work["launched"]) if trace.on_gpu else (work["thread"], work["start"])
    owners = _Owners(trace)
    charges = list(map(owners.charge, work.itertuples(), threads, times))
    kept = work[["start", "end", "ms", "thread", "correlation", "replayed"]]
    return pd.concat([kept, _frame(charges, work.index)], axis=1)


def _frame(charges: list[Charge], index: pd.Index) -> pd.DataFrame:
    return pd.DataFrame(charges, index, list(Charge._fields)).astype({"backward": bool, "is_kind": bool})


class _Nest:
    """One thread's spans of one kind."""

    def __init__(self, events: pd.DataFrame) -> None:
        self.events: list[Any] = list(events.itertuples())
        self._starts, self._around = events["start"].tolist(), intervals.enclosing(spans_of(events)).tolist()

    def at(self, time: float) -> list[Any]:
        """The innermost first."""
        return [each for each in self.around(bisect_right(self._starts, time) - 1) if each.end >= time]

    def around(self, at: int) -> list[Any]:
        found = []
        while at >= 0:
            found.append(self.events[at])
            at = self._around[at]
        return found


class _Owners:
    def __init__(self, trace: Trace) -> None:
        self._ops, self._annotations = (
            {thread: _Nest(events) for thread, events in trace.of(kind).groupby("thread")}
            for kind in ("cpu_op", ANNOTATION)
        )
        spans = trace.of("user_annotation")
        self._spans = spans[~spans["name"].str.match(_NO_PLACE) & (spans["thread"] == trace.steps["thread"].iloc[0])]
        self._span_times, self._span_names = spans_of(self._spans), self._spans["name"].tolist()
        self._counts: dict[int, Count | None] = {}
        self._made_in = self._makers_of_nodes(trace.steps["thread"].iloc[0])

    def _makers_of_nodes(self, training_thread: Any) -> dict[int, list[Any]]:
        """For each autograd node that ran, the annotations that it was made within. Each thread numbers its own."""
        makers: dict[tuple[Any, int], list[Any]] = {}
        for thread, nest in self._annotations.items():
            for at, annotation in enumerate(nest.events):
                numbers, around = range(*annotation.args.get("nodes", (0, 0))), nest.around(at)
                makers |= {(thread, number): around for number in numbers}
        made_in = {}
        for thread, nest in self._ops.items():
            found: list[Any] = []
            for at, node in ((at, each) for at, each in enumerate(nest.events) if each.name.startswith(_NODE)):
                # A weight's own node is older than the step. It runs as soon as its gradient has been made.
                if not node.name.endswith("AccumulateGrad"):
                    recomputed = any(each.name.startswith(_NODE) for each in nest.around(at)[1:])
                    key = thread if recomputed else training_thread, node.args.get("Sequence number")
                    found = makers.get(key, [])
                made_in[node.Index] = found
        return made_in

    def charge(self, kernel: Any, thread: Any, time: float) -> Charge:
        ops, own = (nests[thread].at(time) if thread in nests else [] for nests in (self._ops, self._annotations))
        nodes = [op for op in ops if op.name.startswith(_NODE)]
        inherited = [annotation for node in nodes for annotation in self._made_in[node.Index]]
        if kernel.replayed:  # Of what surrounds a graph's launch, only an optimizer's step is sure to own all of it.
            own = [each for each in own if "optimizer" in each.args]
            return Charge(_place(own) or GRAPH, backward=bool(nodes), **self._kind(kernel, [], own, []))
        place = _place([*own, *inherited]) or (None if nodes else self._span_at(time)) or NO_MODULE
        return Charge(place, backward=bool(nodes), **self._kind(kernel, ops, own, inherited))

    def _kind(self, kernel: Any, ops: list[Any], own: list[Any], inherited: list[Any]) -> dict[str, Any]:
        if kernel.name.startswith("nccl") or any(op.name.startswith("c10d::") for op in ops):
            return {"kind": COMMUNICATION}
        if kernel.name.startswith(("Memcpy HtoD", "Memcpy DtoH")):
            count = Count(bus_bytes=kernel.args["bytes"]) if "bytes" in kernel.args else None
            return {"kind": BUS_COPY, "call": kernel.Index, "work": count}
        if counted := next((each for each in own if "kind" in each.args), None):
            return {"kind": counted.args["kind"], "call": counted.Index, "work": _count(counted, "count")}
        if lookup := next((each for each in inherited if "backward_kind" in each.args), None):
            if "indice_weights" not in kernel.name:
                kind, count = lookup.args["backward_kind"], _count(lookup, "backward_count")
            elif lookup.args["learns_weights"]:
                kind, count = ID_WEIGHTS, _count(lookup, "count")  # It reads all that the lookup did.
            else:
                kind, count = UNREAD_ID_WEIGHTS, Count()
            return {"kind": kind, "call": lookup.Index, "work": count}
        for op in reversed(ops):
            if known := operators.kind_of(op.name):
                if op.Index not in self._counts:
                    self._counts[op.Index] = operators.count_of(op.name, op.args)
                return {"kind": known, "call": op.Index, "work": self._counts[op.Index]}
        for pattern, known in _KERNEL_KINDS.items():
            if re.search(pattern, kernel.name):
                return {"kind": known}
        is_operators = ops and "::" in ops[0].name and not ops[0].name.startswith("autograd::")
        return {"kind": ops[0].name if is_operators else short_name(kernel.name.removeprefix(_NODE)), "is_kind": False}

    def _span_at(self, time: float) -> str | None:
        """The outermost that has a name of its own, such as TorchRec's `## copy_batch_to_gpu 12 ##`."""
        (inside,) = np.nonzero((self._span_times[:, 0] <= time) & (time <= self._span_times[:, 1]))
        return re.sub(r"^## | ?\d* ##$", "", self._span_names[inside[0]]) if len(inside) else None


def _place(annotations: list[Any]) -> str | None:
    for key, name in ("tables", _tables), ("module", str), ("optimizer", "optimizer {}".format):
        if found := next((each.args[key] for each in annotations if key in each.args), None):
            return name(found)
    return None


def _tables(names: Sequence[str]) -> str:
    """`tables item_* (20), user`, for those of one kernel."""
    names = list(dict.fromkeys(names))
    stems = [re.sub(r"\d+", "*", name) for name in names]
    alike = Counter(stems)
    parts = [name if alike[stem] == 1 else f"{stem} ({alike[stem]})" for stem, name in zip(stems, names, strict=True)]
    parts = sorted(set(parts))
    more = f" and {len(parts) - _TABLES_NAMED} more" if len(parts) > _TABLES_NAMED else ""
    return f"table{'s' * (len(names) > 1)} {', '.join(parts[:_TABLES_NAMED])}{more}"


def _count(annotation: Any, key: str) -> Count | None:
    return Count(**fields) if (fields := annotation.args.get(key)) else None
