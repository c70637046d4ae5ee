"""Training steps under `model.compile` and `model.cuda_graph`: what is padded, and what goes inside the graphs."""

from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.func import functional_call
from torch.optim import Optimizer
from torchrec.streamable import Pipelineable

from recbench.data import Batch
from recbench.data.lookups import Block
from recbench.errors import UsageError
from recbench.models import Output
from recbench.parallel.recommender import Recommender
from recbench.records import span
from recbench.training.compiling import BlockNames, CompiledDense, Dense
from recbench.training.graphs import Passes, ReplayedOptimizer, Workspace

_SMALLEST_SIZE = 128
_SIGNIFICANT_BITS = 3
"""Four sizes to each doubling, so that padding adds under a quarter."""
_MOST_SHAPES = 32
_STEPS_AHEAD = 2
"""Of the host. Each further one would only keep its batch on the device."""


@dataclass(frozen=True)
class FastSettings:
    compile: bool
    cuda_graph: bool
    graph_sizes: Sequence[int] | None

    def __post_init__(self) -> None:
        if self.graph_sizes is not None and min(self.graph_sizes, default=0) < 1:
            raise UsageError("model.graph_sizes needs at least one size, and each must be positive.")

    def check(self, device: torch.device, splits_layers: bool) -> None:
        if self.cuda_graph and device.type != "cuda":
            raise UsageError(
                f"model.cuda_graph needs a CUDA device, and this run is on {device.type}. Set it to false."
            )
        if splits_layers and (self.compile or self.cuda_graph):
            raise UsageError(
                "Tensor and context parallelism plan each batch's exchanges on the host. "
                f"Remove them, or set model.{'cuda_graph' if self.cuda_graph else 'compile'} to false."
            )

    def room(self, count: int) -> int:
        """What a number of ids or items is padded to. It depends on nothing else, so a resumed run pads alike."""
        if not self.cuda_graph:
            return count
        if self.graph_sizes is None:
            unit = 1 << max(count.bit_length() - _SIGNIFICANT_BITS, 0)
            return max(-(-count // unit) * unit, _SMALLEST_SIZE)
        if count > max(self.graph_sizes):
            raise UsageError(
                f"A batch has {count:,} ids or items, but the largest of model.graph_sizes is "
                f"{max(self.graph_sizes):,}. Add a larger size, or leave the setting out."
            )
        return min(size for size in self.graph_sizes if size >= count)


class FastPath:
    """Takes the place of `Recommender.forward` in training steps. By itself, it only compiles."""

    def __init__(self, recommender: Recommender, settings: FastSettings) -> None:
        self._tables, self._model, self._room = recommender.tables, recommender.model, settings.room
        self._dense = (CompiledDense if settings.compile else Dense)(recommender.model)

    def __call__(self, batch: Batch) -> Output:
        padded = self._model.pad(batch, self._room)
        names, rows = _apart(self._look_up(batch))
        with span("dense forward"):
            for at, (features, _) in enumerate(names):
                if spare := padded.rows.get(features[0], len(rows[at])) - len(rows[at]):
                    rows[at] = torch.nn.functional.pad(rows[at], (0, 0, 0, spare))
            # Copied, or torch.compile would compile once for a view of the batch's buffer and again for a padded one.
            tensors, constants = _fields_of(padded.batch)
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}
            return self._dense(_batch_of(type(padded.batch), tensors | constants), names, rows)

    def describe(self) -> dict[str, Any]:
        """What really ran, for the run's record."""
        return self._dense.describe() | {"cuda_graph": False}

    def close(self) -> None:
        pass

    def _look_up(self, batch: Batch) -> list[Block]:
        with span("embedding"):
            return self._tables(batch).blocks()


class GraphedPath(FastPath):
    def __init__(
        self, recommender: Recommender, settings: FastSettings, optimizer: Optimizer, runs_ahead: bool
    ) -> None:
        """A pipeline that `runs_ahead` starts the lookups itself."""
        super().__init__(recommender, settings)
        self._weights: dict[str, Tensor] = dict(self._dense.named_parameters())
        self._modules = list(self._model.modules())
        device = next(iter(self._weights.values())).device
        self._why_outside = "the pipeline starts them a batch ahead" if runs_ahead else self._tables.why_not_captured()
        self._workspace, self._optimizer = Workspace.on(device), ReplayedOptimizer(optimizer, device)
        self._passes: dict[Hashable, Passes] = {}
        self._begun: deque[torch.Event] = deque(torch.Event(device) for _ in range(_STEPS_AHEAD + 1))
        self._steps = 0

    def __call__(self, batch: Batch) -> Output:
        self._keep_pace()
        padded, names = self._model.pad(batch, self._room), None
        if self._why_outside:
            names, rows = _apart(self._look_up(batch))
            sizes = [padded.rows.get(features[0], len(each)) for (features, _), each in zip(names, rows, strict=True)]
            sparse = {f"rows {at}": pair for at, pair in enumerate(zip(rows, sizes, strict=True))}
        else:
            sparse = self._tables.begin_captured_step(batch, self._room, padded.rows)
        tensors, constants = _fields_of(padded.batch)
        inputs = sparse | {name: (tensor, len(tensor) if tensor.ndim else 0) for name, tensor in tensors.items()}

        def forward(buffers: dict[str, Tensor], weights: dict[str, Tensor]) -> Output:
            own = {name: buffers[name] for name in sparse}
            looked_up = (names, [*own.values()]) if names else self._captured_lookup(own, padded.rows)
            static = _batch_of(type(padded.batch), {name: buffers[name] for name in tensors} | constants)
            return functional_call(self._dense, weights, (static, *looked_up))

        for weight in self._weights.values():
            if weight.grad is not None:  # It is being accumulated, and may lie in a graph's memory.
                weight.grad = weight.grad.clone()
        with span("dense forward"):
            passes = self._passes_for(inputs, (names, *constants.items(), *padded.rows.items()))
            tensors_in = {name: each for name, (each, _) in inputs.items()}
            return passes(forward, tensors_in, self._weights, self._join, alone=not self._why_outside)

    def describe(self) -> dict[str, Any]:
        graphs = {
            "replays": ["dense", "optimizer", *([] if self._why_outside else ["lookups", "table updates"])],
            **({"lookups_outside_because": self._why_outside} if self._why_outside else {}),
            "shapes": len(self._passes),
            "steps_replayed": self._steps - len(self._passes),
        }
        return super().describe() | {"cuda_graph": graphs}

    def close(self) -> None:
        self._optimizer.close()

    def _captured_lookup(self, ids: dict[str, Tensor], rows: Mapping[str, int]) -> tuple[BlockNames, list[Tensor]]:
        return _apart(self._tables.captured_lookup(ids, rows).blocks())

    def _join(self) -> None:
        if not self._why_outside:
            self._tables.join()

    def _passes_for(self, inputs: dict[str, tuple[Tensor, int]], constants: Hashable) -> Passes:
        """By all that a capture would fix, and that can be seen from outside the model."""
        shapes = tuple(
            (name, size, each.shape[1:], each.dtype, each.requires_grad) for name, (each, size) in inputs.items()
        )
        weights = tuple((each.data_ptr(), each.requires_grad) for each in self._weights.values())
        key = shapes, constants, weights, tuple(module.training for module in self._modules)
        if key not in self._passes:
            name = type(self._model).__name__
            if len(self._passes) == _MOST_SHAPES:
                raise UsageError(
                    f"The batches of {name} come in over {_MOST_SHAPES} shapes, and each needs its own graphs. Set "
                    "model.graph_sizes to a few sizes, give the model a `pad` method, or set model.cuda_graph to false."
                )
            self._passes[key] = Passes(name, inputs, self._workspace)
        self._steps += 1
        return self._passes[key]

    def _keep_pace(self) -> None:
        """Waits until the device has begun the oldest of the steps that may be queued."""
        self._begun.rotate()
        self._begun[0].record()
        self._begun[-1].synchronize()


class _Withheld:
    """Stands for a field whose sizes or values are on the host, where a graph would keep those of its first batch."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise UsageError(
            f"The model reads batch.{self._name}, which model.compile and model.cuda_graph cannot follow from batch to "
            "batch. Give the model a `pad` method that puts what it needs into tensors, or set those two to false."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __getitem__ = __len__ = __array__ = __add__ = __sub__ = __mul__ = __rmul__ = __lt__ = __gt__ = _refuse


_withheld = cache(_Withheld)


def _fields_of(batch: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Its tensors, and the rest."""
    tensors, constants = {}, {}
    for field in fields(batch):
        if isinstance(value := getattr(batch, field.name), Tensor):
            tensors[field.name] = value
        else:
            constant = isinstance(value, Hashable) and not isinstance(value, Pipelineable)
            constants[field.name] = value if constant else _withheld(field.name)
    return tensors, constants


def _batch_of(kind: type, values: dict[str, Any]) -> Any:
    batch: Any = object.__new__(kind)  # Its own checks would read the fields that are withheld.
    vars(batch).update(values)
    return batch


def _apart(blocks: list[Block]) -> tuple[BlockNames, list[Tensor]]:
    return tuple((block.features, block.widths) for block in blocks), [block.values for block in blocks]
