"""The dense model as a function of tensors, plain or under torch.compile.

Left to itself, torch runs as plain Python whatever it cannot trace, and gives up on a model that keeps recompiling.
Here both are errors.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn

from recbench.data.lookups import Block, Embeddings
from recbench.errors import UsageError
from recbench.models import Model, Output

BlockNames = tuple[tuple[tuple[str, ...], tuple[int, ...]], ...]
"""The features and the widths of each block of embeddings."""

_MOST_STEPS_THAT_COMPILE = 6
"""torch compiles again for a size of 0 or 1, and when it first sees a number change that is no tensor's length."""
_ASKED_FOR = "torch.compiler.disable"


class Dense(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Any, names: BlockNames, rows: list[Tensor]) -> Output:
        blocks = [Block(features, widths, values) for (features, widths), values in zip(names, rows, strict=True)]
        return self.model(batch, Embeddings.of(blocks))

    def describe(self) -> dict[str, Any]:
        return {"compile": False}


class CompiledDense(Dense):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._compiled = torch.compile(Dense.forward)
        self._graphs = self._steps_that_compiled = self._left_out = 0

    def forward(self, batch: Any, names: BlockNames, rows: list[Tensor]) -> Output:
        from torch._dynamo import config, exc, maybe_mark_dynamic, utils
        from torch._functorch import config as autograd_config

        for tensor in [*rows, *(getattr(batch, field.name) for field in fields(batch))]:
            if isinstance(tensor, Tensor) and tensor.ndim:
                maybe_mark_dynamic(tensor, 0)
        graphs, breaks = utils.counters["stats"]["unique_graphs"], Counter(utils.counters["graph_break"])
        # torch's own limit counts every model that this process has compiled.
        limits: dict[str, Any] = {
            "recompile_limit": config.accumulated_recompile_limit,
            "fail_on_recompile_limit_hit": True,
        }
        try:
            with (
                config.patch(optimize_ddp=False, suppress_errors=False, **limits),
                autograd_config.patch(force_non_lazy_backward_lowering=True),
            ):
                output = self._compiled(self, batch, names, rows)
        except exc.TorchDynamoException as error:
            raise self._refusal(str(error).partition("\nSet TORCHDYNAMO_VERBOSE")[0].strip()) from error
        self._check_breaks(utils.counters["graph_break"] - breaks)
        if (new := utils.counters["stats"]["unique_graphs"] - graphs) > 0:
            self._count(new, (failures[-1] for failures in utils.guard_failures.values() if failures))
        return output

    def describe(self) -> dict[str, Any]:
        return {"compile": {"backend": "inductor", "graphs": self._graphs, "leaves_parts_out": bool(self._left_out)}}

    def _check_breaks(self, breaks: Iterable[str]) -> None:
        for reason in breaks:
            if _ASKED_FOR not in reason.partition("\n")[0]:
                cause = ". ".join(line.strip().rstrip(".") for line in reason.splitlines()[:2])
                advice = f"Rewrite that part, or put it in a function under @{_ASKED_FOR}. TORCH_LOGS=graph_breaks"
                raise self._refusal(f"{cause}. {advice} shows where it is")
            self._left_out += 1

    def _count(self, graphs: int, reasons: Iterable[object]) -> None:
        self._graphs += graphs
        self._steps_that_compiled += 1
        if self._steps_that_compiled > _MOST_STEPS_THAT_COMPILE:
            *_, reason = "", *reasons
            failed = str(reason).partition("\n")[0]
            raise self._refusal(f"It keeps being compiled again, last because this no longer held: {failed}")

    def _refusal(self, cause: str) -> UsageError:
        name = type(self.model).__name__
        return UsageError(f"{name} cannot be compiled. {cause.rstrip('.')}. Or set model.compile to false.")
