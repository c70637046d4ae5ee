"""A rank's trace: torch.profiler's Chrome JSON, gzipped, with three more kinds of event.

`python_line` events give the source line that the training thread was on. `allocator` events mark where torch's
own allocator took memory from the driver (`segment_alloc`) or gave it back (`segment_free`). `annotation` events span a
module's call, a table's work, an optimizer's step or a counted block, and their `args` say which, and what it counted.
"""

import gzip
import json
import re
import zlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from recbench.tracking import intervals
from recbench.tracking.spool import trace_name as trace_name

STEP_PREFIX = "ProfilerStep#"  # What other tools look for.
WAIT_SPAN = "communication wait"
ANNOTATION = "annotation"

_CALLS = ("cuda_runtime", "cuda_driver")
_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")


class UnreadableTrace(ValueError):
    pass


def short_name(kernel: str) -> str:
    """Without C++'s return type, template arguments and parameters."""
    name = kernel.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split(r"[<(]", name)[0].strip()[:80] or kernel[:80]


def spans_of(events: pd.DataFrame) -> np.ndarray:
    return events[["start", "end"]].to_numpy(float)


@dataclass(frozen=True)
class Trace:
    events: pd.DataFrame
    """`kind`, `name`, `args`, `thread`, `start` and `end` in ms, and `step`, which is -1 outside the traced steps.

    Device work also has `launched` and `launcher`, a thread. It belongs to the step that launched it. What a CUDA
    graph launched is `replayed`, and runs on streams of the driver's choosing.
    """
    steps: pd.DataFrame
    """The events that span the steps, by step."""
    allocator: str | None
    """The backend of torch's CUDA allocator. None on a CPU."""
    memory: dict[str, float] | None = None
    """The bytes of the tables, the dense weights and the optimizer state. Older traces lack them."""
    _by_kinds: dict[tuple[str, ...], pd.DataFrame] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.parse(json.loads(gzip.decompress(path.read_bytes()).decode(errors="replace"), strict=False))
        except EOFError:
            raise UnreadableTrace("it is cut short") from None
        except UnreadableTrace:
            raise
        except (OSError, zlib.error, ValueError, LookupError, TypeError, AttributeError):
            raise UnreadableTrace("it is damaged, or not a trace that recbench recorded") from None

    @classmethod
    def parse(cls, content: dict[str, Any]) -> Self:
        fields = [
            (each["cat"], each["name"], each["tid"], each["ts"], each["dur"], each.get("args", {}))
            for each in content["traceEvents"]
            if each.get("ph") == "X" and "cat" in each
        ]
        events = pd.DataFrame(fields, columns=["kind", "name", "thread", "start", "ms", "args"])
        events["correlation"] = [args.get("correlation") for args in events["args"]]
        events = events.astype({"kind": str, "name": str, "start": float, "ms": float, "correlation": float})
        events["start"], events["ms"] = (events["start"] - events["start"].min()) / 1000, events["ms"] / 1000
        events["end"] = events["start"] + events["ms"]
        events = events.sort_values(["start", "ms"], ascending=[True, False], ignore_index=True)

        steps = events[(events["kind"] == "user_annotation") & events["name"].str.startswith(STEP_PREFIX)]
        if steps.empty:
            raise UnreadableTrace("it holds no whole step")
        steps = steps.set_axis(steps["name"].str.removeprefix(STEP_PREFIX).astype(int).to_numpy())

        calls = events[events["kind"].isin(_CALLS)].dropna(subset="correlation").drop_duplicates("correlation")
        on_device = events["kind"].isin(_DEVICE_WORK)
        for own, its_calls in ("launched", "start"), ("launcher", "thread"):
            events[own] = events["correlation"].map(calls.set_index("correlation")[its_calls]).where(on_device)
        replays = calls.loc[calls["name"].str.contains("GraphLaunch"), "correlation"]
        events["replayed"] = on_device & events["correlation"].isin(replays)
        issued = events["launched"].where(on_device, events["start"]).to_numpy(float)
        at = np.searchsorted(steps["start"], issued, side="right") - 1
        events["step"] = np.where((at >= 0) & (issued < steps["end"].to_numpy()[at]), steps.index[at], -1)
        return cls(events, steps, content["recbench"]["allocator"], content["recbench"].get("memory"))

    @property
    def on_gpu(self) -> bool:
        return self.allocator is not None

    @property
    def calls(self) -> pd.DataFrame:
        """Into CUDA's runtime and driver."""
        return self.of(*_CALLS)

    @property
    def device_work(self) -> pd.DataFrame:
        return self.of(*_DEVICE_WORK)

    @cached_property
    def compute(self) -> pd.DataFrame:
        """The kernels that do work. One of NCCL's spins for as long as its rank waits."""
        return self.of("kernel").drop(self.nccl.index)

    @cached_property
    def operators(self) -> pd.DataFrame:
        """With the time that is each one's own: not that of those it calls, nor a wait, nor the making of a batch."""
        operators = self.of("cpu_op")
        operators = operators[operators["thread"] == self.steps["thread"].iloc[0]]
        elsewhere = np.concatenate([spans_of(self.named(name)) for name in (WAIT_SPAN, "data")])
        spans = spans_of(operators)
        whole = spans[:, 1] - spans[:, 0] - intervals.covered(spans, elsewhere)
        own, callers = whole.copy(), intervals.enclosing(spans)
        np.subtract.at(own, callers[callers >= 0], whole[callers >= 0])
        return operators.assign(ms=np.maximum(own, 0))

    @cached_property
    def nccl(self) -> pd.DataFrame:
        kernels = self.of("kernel")
        return kernels[kernels["name"].str.startswith("nccl")]

    def without(self, steps: pd.Index) -> Self:
        """As if those had not been traced, unless that leaves none."""
        kept = self.steps.drop(steps, errors="ignore")
        if len(kept) in (0, len(self.steps)):
            return self
        events = self.events.assign(step=self.events["step"].where(self.events["step"].isin(kept.index), -1))
        return type(self)(events, kept, self.allocator, self.memory)

    def of(self, *kinds: str) -> pd.DataFrame:
        if kinds not in self._by_kinds:
            self._by_kinds[kinds] = self.events[self.events["kind"].isin(kinds)]
        return self._by_kinds[kinds]

    def named(self, name: str) -> pd.DataFrame:
        """The spans of a phase."""
        spans = self.of("user_annotation")
        return spans[spans["name"] == name]

    def line_during(self, start: float, end: float) -> str | None:
        """The source line that was sampled for most of that time."""
        lines = self.of("python_line")
        shared = np.minimum(lines["end"], end) - np.maximum(lines["start"], start)
        return lines["name"][shared.idxmax()] if (shared > 0).any() else None

    def op_around(self, call: Any) -> str | None:
        """The outermost of torch's operators that a call was made in, passing over autograd's wrappers."""
        ops = self.of("cpu_op")
        ops = ops[(ops["thread"] == call.thread) & (ops["start"] <= call.start) & (ops["end"] >= call.end)]
        return next((name for name in ops["name"] if not name.startswith("autograd::")), None)

    def busy_ms(self) -> dict[int, float]:
        """For each step, how long any kernel computed between its first and its last on the compute stream.

        Another stream's kernel counts when it runs, which may be a step before or after the one that launched it.
        """
        if (compute := self.compute).empty:
            return {}
        main = compute[compute["replayed"] | (compute["thread"] == compute.groupby("thread")["ms"].sum().idxmax())]
        windows = main[main["step"] >= 0].groupby("step").agg({"start": "min", "end": "max"})
        return dict(zip(windows.index, intervals.covered(spans_of(windows), spans_of(compute)).tolist(), strict=True))
