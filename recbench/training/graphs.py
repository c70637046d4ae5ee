"""CUDA graphs of the forward pass, the backward pass and the optimizer.

Each has a graph of its own. So pipelines, DDP, clipping and Lightning's hooks work between them as they always do, and
each phase is still timed.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any, NamedTuple, SupportsFloat

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import SGD, Adagrad, Optimizer

from recbench.errors import UsageError
from recbench.models import Output
from recbench.records import recording_to, report_each

_MOST_OPTIMIZER_GRAPHS = 8


class Workspace(NamedTuple):
    """Graphs that share one never run at once, so they take the memory of the largest, and not of all."""

    stream: torch.cuda.Stream
    pool: Any

    @classmethod
    def on(cls, device: torch.device) -> "Workspace":
        return cls(torch.cuda.Stream(device), torch.cuda.graph_pool_handle())


class Replayed:
    """Work on tensors that stay where they are. Its first call runs it, which loads and compiles its kernels.

    The second captures it. So every call does the work exactly once, and no warm-up has to be undone.
    """

    def __init__(self, what: str, workspace: Workspace) -> None:
        self._what, self._workspace = what, workspace
        self._warm = False
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, work: Callable[[], None]) -> None:
        if self.graph is None:
            self._reports = _Reports()
            with recording_to(self._reports):
                self._capture(work) if self._warm else work()
            self._warm = True
        if self.graph is not None:
            self.graph.replay()
        for names, values in self._reports.kept:
            report_each(names, values)

    def _capture(self, work: Callable[[], None]) -> None:
        graph, (stream, pool), random = torch.cuda.CUDAGraph(), self._workspace, torch.get_rng_state()
        try:
            # The outer stream is restored even if the capture cannot be ended. Other threads may pin memory meanwhile.
            with torch.cuda.stream(stream), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                _without_syncs(work)
        except RuntimeError as error:
            cause = error.__context__ or error  # Ending a broken capture fails too.
            if isinstance(cause, torch.OutOfMemoryError | UsageError):
                raise cause from None
            raise self._refusal(f"It must not wait for the GPU, as .item() does. {_first_line(cause)}") from cause
        if not torch.equal(random, torch.get_rng_state()):
            raise self._refusal("It draws random numbers on the host, which every replay would repeat")
        self.graph = graph

    def _refusal(self, cause: str) -> UsageError:
        return UsageError(f"{self._what} cannot be captured. {cause}. Change that, or set model.cuda_graph to false.")


def _without_syncs(work: Callable[[], None]) -> None:
    """torch then refuses a wait before CUDA sees it. A capture that CUDA has voided leaves the generator unusable."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".")


class _Reports:
    """Keeps the tensors that a graph reports. A number from the host, or a phase's time, would never change again."""

    def __init__(self) -> None:
        self.kept: list[tuple[Sequence[str], Tensor]] = []

    def add(self, values: Mapping[str, SupportsFloat]) -> None:
        for name, value in values.items():
            if isinstance(value, Tensor):
                self.add_each([name], value.reshape(-1))

    def add_each(self, columns: Sequence[str], values: Tensor) -> None:
        if values.is_cuda:
            self.kept.append((columns, values.detach().clone()))

    def mark(self) -> None:
        pass

    def end_phase(self, column: str, start: Any) -> None:
        pass

    def restart(self) -> None:
        pass


Forward = Callable[[dict[str, Tensor], dict[str, Tensor]], Output]
"""Of the inputs and the weights, both by name."""


class Passes:
    """The forward and backward pass for inputs of one shape. To autograd they are a single node, also when they first
    run, so ranks start their collectives in the same order whichever of them has seen its shape before.
    """

    def __init__(self, what: str, inputs: Mapping[str, tuple[Tensor, int]], workspace: Workspace) -> None:
        """Each input comes with the length that it is padded to."""
        self._trigger = torch.empty(0, device="cpu", requires_grad=True)
        self._buffers = {
            name: tensor.new_zeros((length, *tensor.shape[1:]) if tensor.ndim else ())
            for name, (tensor, length) in inputs.items()
        }
        self._what = what
        self._filled: dict[str, int] = {}
        """How much of each buffer is not zeros."""
        self._upstream: Tensor | None = None
        self._forward = Replayed(f"The forward pass of {what}", workspace)
        self._backward = Replayed(f"The backward pass of {what}", workspace)

    def __call__(
        self,
        forward: Forward,
        inputs: dict[str, Tensor],
        weights: dict[str, Tensor],
        end: Callable[[], None],
        alone: bool,
    ) -> Output:
        """`end` joins any streams that a pass has forked. Unless the rank is `alone`, DDP has to see the gradients."""
        self._fill(inputs)
        self._end = end
        self._forward(lambda: self._joined(self._run_forward, forward, inputs, weights))
        self._given = [inputs[name] if name in inputs else weights[name] for name in self._used]
        # Autograd takes longer to hand the weights their gradients than the graph takes to launch.
        self._direct = alone and not any(map(_needs_autograd, self._given))
        loss = _Node.apply(self, self._trigger, *([] if self._direct else self._given))
        return Output(loss, self._terms.clone() if isinstance(self._terms, Tensor) else self._terms)

    def loss(self) -> Tensor:
        return self._loss.detach()

    def gradients(self, upstream: Tensor) -> list[Tensor | None]:
        """Those of the weights are the graph's own memory, which the next forward pass may overwrite."""
        self._upstream = upstream.clone() if self._upstream is None else self._upstream.copy_(upstream)
        self._backward(lambda: self._joined(self._run_backward))
        pairs, self._given = list(zip(self._given, self._gradients, strict=False)), []
        if self._direct:
            for weight, gradient in pairs:
                weight.grad = gradient
            return []
        return [gradient if gradient is None else _handed_to(leaf, gradient) for leaf, gradient in pairs]

    @torch.no_grad()
    def _fill(self, inputs: dict[str, Tensor]) -> None:
        for name, tensor in inputs.items():
            if (buffer := self._buffers[name]).shape != tensor.shape:
                length, before = len(tensor), self._filled.get(name, 0)
                if length < before:
                    buffer[length:before].zero_()
                buffer = buffer[:length]
            self._filled[name] = len(buffer) if buffer.ndim else 0
            buffer.copy_(tensor)

    def _joined(self, run: Callable[..., None], *args: Any) -> None:
        try:
            run(*args)
        finally:
            self._end()  # Also after an error, as CUDA voids a capture that has a stream still forked.

    def _run_forward(self, forward: Forward, inputs: dict[str, Tensor], weights: dict[str, Tensor]) -> None:
        # New leaves on the same memory. Autograd ties a leaf to its first stream, and DDP keeps the weights' ties.
        leaves = {name: self._buffers[name].detach().requires_grad_(inputs[name].requires_grad) for name in inputs}
        aliases: dict[str, Tensor] = {
            name: Parameter(each.detach(), each.requires_grad) for name, each in weights.items()
        }
        self._loss, self._terms, *_ = forward(leaves, aliases)
        reached = _leaves_of(self._loss)
        if missed := [name.removeprefix("model.") for name, weight in weights.items() if id(weight) in reached]:
            raise UsageError(
                f"{self._what} cannot be captured, as it keeps its weight {missed[0]} in a list or a closure, where a "
                "graph would not train it. Read it from its module, or set model.cuda_graph to false."
            )
        named = {name: reached.pop(id(leaf)) for name, leaf in (leaves | aliases).items() if id(leaf) in reached}
        self._used, self._leaves = list(named), [*named.values(), *reached.values()]  # The rest are the tables'.

    def _run_backward(self) -> None:
        gradients = torch.autograd.grad(self._loss, self._leaves, self._upstream, allow_unused=True)
        self._gradients = list(_as_grads(self._leaves, gradients))
        self._loss, self._leaves = self._loss.detach(), []


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, *_: Tensor) -> Tensor:
        ctx.passes = passes
        return passes.loss()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.passes.gradients(upstream)


def _needs_autograd(leaf: Tensor) -> bool:
    is_fresh_weight = type(leaf) is Parameter and leaf.grad is None
    return not is_fresh_weight or bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def _handed_to(leaf: Tensor, gradient: Tensor) -> Tensor:
    """A weight's is a new tensor, which autograd need not copy. Tables and pipelines may keep theirs for longer."""
    return gradient.detach() if isinstance(leaf, Parameter) else gradient[: len(leaf)].clone()


def _as_grads(leaves: list[Tensor], gradients: Iterable[Tensor | None]) -> Iterator[Tensor | None]:
    """Each weight's in its layout, and in memory of its own. Autograd gives both terms of a sum the same tensor."""
    seen = set()
    for leaf, gradient in zip(leaves, gradients, strict=True):
        if gradient is not None and isinstance(leaf, Parameter):
            if gradient.untyped_storage() in seen or gradient.stride() != leaf.stride():
                gradient = torch.empty_like(leaf).copy_(gradient)
            seen.add(gradient.untyped_storage())
        yield gradient


def _leaves_of(loss: Tensor) -> dict[int, Tensor]:
    """By their ids. DDP has to see which weights a pass leaves unused."""
    leaves, seen, pending = {}, set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if (leaf := getattr(node, "variable", None)) is not None:
                leaves[id(leaf)] = leaf
    return leaves


class ReplayedOptimizer:
    """Until `close`, an optimizer's `step` replays. Its rates stay plain numbers for schedulers and checkpoints."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._name = type(optimizer).__name__
        if "capturable" in optimizer.defaults:
            self._for_capture: dict[str, Any] = {"capturable": True}
        elif type(optimizer).step in (SGD.step, Adagrad.step):  # Only their fused kernels read a rate on the device.
            self._for_capture = {"fused": True, "foreach": False}
        else:
            raise UsageError(
                f"The optimizer {self._name} cannot be captured, as it has no `capturable` setting. "
                "Choose another, such as Adam, Adagrad, RMSprop or SGD, or set model.cuda_graph to false."
            )
        self._optimizer, self._device = optimizer, device
        self._settings: list[dict[str, Any]] = []
        self._tensors: object = None
        self._graphs = 0
        self._own_step = vars(optimizer).get("step")  # A scheduler's.

        def step(_: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
            with torch.enable_grad():
                loss = closure() if closure else None
            self._step()
            return loss

        hooked = Optimizer.profile_hook_step(step)
        vars(hooked)["_wrapped_by_lr_sched"] = True
        # torch 2.11 would refuse its own fused Adagrad on a GPU, and would warn of the first, uncaptured step.
        vars(optimizer).update(_need_device_dtype_check_for_fused=False, _warned_capturable_if_run_uncaptured=True)
        vars(optimizer)["step"] = MethodType(hooked, optimizer)

    def close(self) -> None:
        del vars(self._optimizer)["step"]
        if self._own_step:
            vars(self._optimizer)["step"] = self._own_step

    def _step(self) -> None:
        optimizer, groups = self._optimizer, self._optimizer.param_groups
        vars(optimizer)["_opt_called"] = True
        weights = [weight for group in groups for weight in group["params"] if weight.grad is not None]
        settings = [{key: value for key, value in group.items() if key not in ("params", "lr")} for group in groups]
        tensors = id(optimizer.state), list(map(Tensor.data_ptr, weights))
        if (settings, tensors) != (self._settings, self._tensors):
            self._start_again(settings)
            self._settings, self._tensors = settings, tensors
        for number, group in enumerate(groups):
            if (rate := float(group["lr"])) != self._last_rates[number]:
                self._rates[number].fill_(rate)
                self._last_rates[number] = rate

        gradients: list[Any] = [weight.grad for weight in weights]
        if self._replayed.graph is None:
            self._gradients = gradients
        elif list(map(Tensor.data_ptr, self._gradients)) != list(map(Tensor.data_ptr, gradients)):
            torch._foreach_copy_(self._gradients, gradients)  # They come from the graph of another shape.
        if weights:
            self._replayed(self._run)

    def _start_again(self, settings: list[dict[str, Any]]) -> None:
        self._graphs += 1
        if self._graphs > _MOST_OPTIMIZER_GRAPHS:
            pairs = zip(settings, self._settings, strict=False)
            changed = sorted({key for new, old in pairs for key in new if new[key] != old.get(key)})
            raise UsageError(
                f"The optimizer {self._name} cannot be replayed, as its {' and '.join(changed) or 'trained weights'} "
                "keep changing, and a graph follows only the learning rate. Give a cyclic scheduler "
                "cycle_momentum=False, or set model.cuda_graph to false."
            )
        self._replayed = Replayed(f"The optimizer {self._name}", Workspace.on(self._device))
        self._rates = [torch.zeros((), device=self._device) for _ in settings]
        self._last_rates = [0.0] * len(settings)
        for state in self._optimizer.state.values():  # A count of steps may be on the host.
            state |= {key: value.to(self._device) for key, value in state.items() if isinstance(value, Tensor)}

    def _run(self) -> None:
        with self._set_for_capture():
            type(self._optimizer).step.__wrapped__(self._optimizer)  # type: ignore[attr-defined]  # Without its hooks.

    @contextmanager
    def _set_for_capture(self) -> Iterator[None]:
        groups = self._optimizer.param_groups
        saved = [dict(group) for group in groups]
        for group, rate in zip(groups, self._rates, strict=True):
            group.update(self._for_capture, lr=rate)
        try:
            yield
        finally:
            for group, settings in zip(groups, saved, strict=True):
                group.update(settings)
