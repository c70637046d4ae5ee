"""Finds the phases of a plain loop that marks none, by watching torch and TorchRec's pipelines.

No hook is put on a module. That would slow every call, have `torch.compile` recompile, and be saved with the model.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import _get_sequence_nr
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from recbench.monitor.phases import Block, Phases
from recbench.monitor.waits import timing_collective_waits, timing_gradient_wait
from recbench.monitor.wrapping import wrapping

_PIPELINE_MODULES = tuple(
    f"torchrec.distributed.train_pipeline.{name}" for name in ("train_pipelines", "experimental_pipelines")
)
# A pipeline names its parts for the profiler, as in `## forward 12 ##`.
_PIPELINE_SPANS = {"forward": "forward", "backward": "backward", "optimizer": "optimizer"}
_PIPELINE_SPANS |= dict.fromkeys(("next_batch", "load_batch", "load"), "data")
_FETCHES_CHECKED = 16  # A loop keeps its order, and the check costs a step several microseconds.


class TorchHooks:
    """They see only the thread that makes them, and nothing that `torch.compile` has compiled."""

    def __init__(self, phases: Phases, resources: ExitStack) -> None:
        self._phases, self._thread = phases, get_ident()
        self._stepping: object = None
        self._around_optimizer: str | None = None
        self._in_backward = False
        self._nodes, self._fetches_to_check, self._fetches_first = _get_sequence_nr(), _FETCHES_CHECKED, True
        self._times_waits = dist.is_initialized() and dist.get_world_size() > 1

        enter = resources.enter_context
        enter(wrapping(DataLoader, "__iter__", self.fetch))
        enter(wrapping(_BaseDataLoaderIter, "__next__", self.fetch))
        enter(wrapping(torch.autograd, "backward", self._backward))
        enter(register_optimizer_step_pre_hook(self._before_optimizer))
        enter(register_optimizer_step_post_hook(self._after_optimizer))
        for module in filter(None, map(sys.modules.get, _PIPELINE_MODULES)):
            if hasattr(module, "record_function"):
                enter(wrapping(module, "record_function", self._pipeline_span))
        if self._times_waits:
            enter(timing_collective_waits())

    def begin_pass(self) -> None:
        if self._fetches_to_check:
            self._nodes = _get_sequence_nr()

    def fetch(self, get: Callable[..., Any], *args: Any) -> Any:
        phases = self._phases
        if is_dynamo_compiling() or phases.current == "data" or get_ident() != self._thread:
            return get(*args)
        outer = phases.switch("data")
        try:
            batch = get(*args)
        finally:
            phases.switch(outer)
            phases.forward_since = None  # As it stays at a loader's end, and in validation.
        if self._fetches_to_check:
            # If autograd's graph has grown, the forward pass began before this fetch, at no known time.
            self._fetches_to_check -= 1
            self._fetches_first &= _get_sequence_nr() == self._nodes
        if self._fetches_first and torch.is_grad_enabled():
            phases.batch_arrived()
        return batch

    def _backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        if is_dynamo_compiling() or self._in_backward or get_ident() != self._thread:
            return backward(tensors, *args, **kwargs)
        outer, self._in_backward = self._phases.switch("backward"), True
        try:
            if not (self._times_waits and isinstance(tensors, Tensor)):
                return backward(tensors, *args, **kwargs)
            with timing_gradient_wait(tensors):
                return backward(tensors, *args, **kwargs)
        finally:
            self._phases.switch(outer)
            self._in_backward = False
            self.begin_pass()

    def _before_optimizer(self, optimizer: object, *_: Any) -> None:
        """Not for one that another one steps, or that steps within the backward pass."""
        if is_dynamo_compiling() or self._phases.current in ("optimizer", "backward") or get_ident() != self._thread:
            return
        self._stepping, self._around_optimizer = optimizer, self._phases.switch("optimizer")

    def _after_optimizer(self, optimizer: object, *_: Any) -> None:
        if not is_dynamo_compiling() and optimizer is self._stepping:
            self._stepping = None
            self._phases.switch(self._around_optimizer)

    def _pipeline_span(self, record_function: Callable[..., Any], name: str, *args: Any) -> Any:
        span = record_function(name, *args)
        if is_dynamo_compiling() or get_ident() != self._thread:
            return span
        phase = _PIPELINE_SPANS.get(name.removeprefix("## ").partition(" ")[0])
        return _both(Block(self._phases, phase), span) if phase else span


@contextmanager
def _both(outer: AbstractContextManager[Any], inner: AbstractContextManager[Any]) -> Iterator[Any]:
    with outer, inner as entered:
        yield entered
