"""Marks in a trace which module or table each part of a step belongs to, and the work that it counted.

torch.profiler can name modules only with its stacks, which slow the host severalfold.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch._C._profiler import _RecordFunctionFast  # `record_function` would slow the host far more.
from torch.autograd import _get_sequence_nr
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from recbench.counts import FP8, LOOKUP, UPDATE, Count, TableGroup, counting
from recbench.errors import say
from recbench.monitor.inventory import FbgemmTables, Inventory, TorchTable, optimizer_count, tables_in
from recbench.tracking.operators import PRODUCTS, count_of
from recbench.tracking.traces import ANNOTATION

_PREFIX = "recbench#"
_MEASURABLE = ("bfloat16", "float16", "float32", FP8)


class Annotations:
    """A span's details are kept here, and joined to its event afterwards. No fault in them reaches the training."""

    def __init__(self, device: torch.device) -> None:
        self.before_traced_steps = True
        """Only then may a count wait for the device."""
        self._device = device
        self._details: dict[int, dict[str, Any]] = {}
        self._model = Inventory()
        self._open: dict[int, list[dict[str, Any]]] = defaultdict(list)
        """Each thread's spans, the innermost last."""
        self._torch_tables: dict[int, TorchTable | FbgemmTables] = {}
        self._tables: dict[int, TableGroup] = {}
        self._stepping: Optimizer | None = None
        self._update, self._updating = ExitStack(), dict[str, Any]()
        self._sampled: dict[object, list[tuple[int, Count]]] = defaultdict(list)
        self._warned = False

    def watch(self, resources: ExitStack) -> None:
        from torch._dynamo.callback import callback_handler as compiles
        from torch._dynamo.eval_frame import skip_code

        real = nn.Module._call_impl

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback():
                return real(module, *args, **kwargs)
            return self._call(real, module, args, kwargs)

        def wrap(_: object = None) -> None:
            nn.Module._call_impl = call  # type: ignore[method-assign,assignment]

        def unwrap(_: object = None) -> None:
            nn.Module._call_impl = real  # type: ignore[method-assign]

        # `torch.compile` would recompile for a hook, for a frame of ours, or once a wrapper that it had seen was gone.
        skip_code(call.__code__)
        resources.callback(unwrap)
        resources.callback(compiles.remove_start_callback, compiles.register_start_callback(unwrap))
        resources.callback(compiles.remove_end_callback, compiles.register_end_callback(wrap))
        wrap()
        resources.enter_context(register_optimizer_step_pre_hook(self._before_optimizer))
        resources.enter_context(register_optimizer_step_post_hook(self._after_optimizer))
        resources.enter_context(self._update)
        resources.enter_context(counting(self._counted))

    def complete(self, events: list[dict[str, Any]]) -> set[str]:
        """Gives each span's event its details. Returns the dtypes of the trace's matrix products."""
        dtypes = {(details.get("count") or {}).get("dtype") for details in self._details.values()}
        for event in events:
            if event.get("cat") == "cpu_op" and event["name"] in PRODUCTS:
                dtypes.add((count_of(event["name"], event.get("args", {})) or Count()).dtype)
            elif event.get("name", "").startswith(_PREFIX):
                details = self._details[int(event["name"].removeprefix(_PREFIX))]
                event.update(cat=ANNOTATION, name=next(iter(details.values())), args=details)
        return {dtype for dtype in dtypes if dtype in _MEASURABLE}

    def memory(self) -> dict[str, float] | None:
        with self._guarded():
            return self._model.memory(self._device, self._tables.values())
        return None

    def _call(self, real: Callable[..., Any], module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        name, tables = None, None
        with self._guarded():
            name = self._model.name_of(module, any("module" in each for each in self._open[threading.get_ident()]))
            if tables := self._torch_tables.get(id(module)) or tables_in(module, name or type(module).__name__):
                self._torch_tables[id(module)] = tables
        if name is None and tables is None:
            return real(module, *args, **kwargs)
        with self._span({"module": name or type(module).__name__}) as details:
            out = real(module, *args, **kwargs)
        if tables:
            with self._guarded():
                details |= self._lookup(tables, out, args, kwargs)
        return out

    def _lookup(self, tables: TorchTable | FbgemmTables, out: Any, args: tuple, kwargs: dict[str, Any]) -> dict:
        self._tables[id(tables)] = tables
        ids = tables.ids_of(*args, **kwargs).numel()
        forward, backward = tables.counts(out, *args, **kwargs) if self._may_wait() else (Count(), Count())
        details: dict[str, Any] = {"kind": LOOKUP, "tables": list(tables.table_names)}
        details["backward_kind"] = tables.backward_kind
        details["count"] = self._for_ids((id(tables), LOOKUP), lambda: forward, ids)
        if count := self._for_ids((id(tables), tables.backward_kind), lambda: backward, ids):
            details["backward_count"] = count | {"bytes": count["bytes"] + tables.gradient_bytes}
        weights = kwargs.get("per_sample_weights", args[2] if len(args) > 2 else None)
        return details | {"learns_weights": weights is not None and weights.requires_grad}

    def _counted(self, kind: str, count: Callable[[], Count] | None, ids: int | None, tables: TableGroup | None) -> Any:
        details: dict[str, Any] = {"kind": kind}
        with self._guarded():
            if tables:
                self._tables[id(tables)], details["tables"] = tables, list(tables.table_names)
            if count and ids is not None:
                around = [each.get("tables", each.get("module")) for each in self._open[threading.get_ident()]]
                details["count"] = self._for_ids((str(details.get("tables") or around[-1:]), kind), count, ids)
            elif count:
                counted = count()  # A user's may hold tensors, which JSON cannot.
                details["count"] = {name: float(getattr(counted, name)) for name in ("bytes", "flops", "bus_bytes")}
                details["count"]["dtype"] = str(counted.dtype).removeprefix("torch.")
        return self._span(details)

    def _may_wait(self) -> bool:
        """A wait would ruin the capture of a CUDA graph."""
        return self.before_traced_steps and not (
            self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        )

    def _for_ids(self, key: object, count: Callable[[], Count], ids: int) -> dict[str, float] | None:
        if self._may_wait():
            self._sampled[key].append((ids, count()))
        if not (sampled_ids := sum(each for each, _ in self._sampled[key])):
            return None
        totals = {name: sum(getattr(each, name) for _, each in self._sampled[key]) for name in ("bytes", "bus_bytes")}
        return {name: float(total * ids / sampled_ids) for name, total in totals.items()}

    def _before_optimizer(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> Any:
        if is_dynamo_compiling() or self._stepping:  # One that another steps is part of that one.
            return None
        self._stepping = optimizer
        if (closure := kwargs.get("closure", args[1] if len(args) > 1 else None)) is None:
            self._begin_update(optimizer)
            return None

        def forward_and_backward() -> Any:
            self._update.close()
            loss = closure()
            self._begin_update(optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": forward_and_backward}
        return (args[0], forward_and_backward, *args[2:]), kwargs

    def _begin_update(self, optimizer: Optimizer) -> None:
        self._model.optimizers.add(optimizer)
        self._updating = self._update.enter_context(self._span({"optimizer": type(optimizer).__name__}))

    def _after_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        if not is_dynamo_compiling() and optimizer is self._stepping:
            self._stepping = None
            self._update.close()
            with self._guarded():
                self._updating |= {"kind": UPDATE, "count": optimizer_count(optimizer)._asdict()}

    @contextmanager
    def _span(self, details: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Autograd numbers its nodes as it makes them, and the trace has a node's number when it runs."""
        self._details[number := id(details)] = details
        (around := self._open[threading.get_ident()]).append(details)
        first = _get_sequence_nr()
        try:
            with _RecordFunctionFast(f"{_PREFIX}{number}"):
                yield details
        finally:
            around.pop()
        if (end := _get_sequence_nr()) > first:
            details["nodes"] = [first, end]

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._warned:
                self._warned = True
                say(f"the breakdown will lack some names or counts: {error!r}")
