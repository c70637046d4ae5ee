"""Times a collective over sizes, and how much of an all-to-all hides behind compute."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from recbench.errors import UsageError, require_at_least
from recbench.micro.collectives import Call, CollectiveName, Payloads, bus_factor, count_wrong, parse_size, size_label
from recbench.micro.ranks import Figures, RankBenchmark


class CollectiveBenchmark(RankBenchmark):
    def __init__(
        self,
        collective: CollectiveName = "all_to_all",
        sizes: Sequence[int | str] = ("4KiB", "1MiB", "64MiB"),
        iterations: int = 20,
    ) -> None:
        """Reports `latency_ms`, `algbw_gb_per_s`, `busbw_gb_per_s` and `bytes` for each size, as in `1MiB/latency_ms`.

        Args:
            collective: One of torch's, or TorchRec's all-to-all of `jagged` ids or of `pooled` rows.
            sizes: Of a rank's larger buffer, in bytes or like 64KiB.
            iterations: Calls in a row, at each size in each step.
        """
        super().__init__()
        require_at_least(1, iterations=iterations)
        if not sizes:
            raise UsageError("model.sizes is empty. Give at least one, such as [1MiB].")
        self.collective, self.iterations = collective, iterations
        self.sizes = {size_label(size): size for size in sorted(map(parse_size, sizes))}

    def workload(self) -> dict[str, Any]:
        kind = self.collective if self.collective in ("all_reduce", "all_gather", "reduce_scatter") else "all_to_all"
        return {"collective": kind, "sizes": list(self.sizes), "iterations": self.iterations}

    def on_train_start(self) -> None:
        build = getattr(Payloads(self.device), self.collective)
        self.calls: dict[str, Call] = {label: build(size) for label, size in self.sizes.items()}

    def prepare(self, step: int) -> Figures:
        for label, call in self.calls.items():
            _require_intact(call.wrong_elements(), f"{self.collective} of {label}")
        return {}

    def measure(self, prepared: Figures) -> Figures:
        figures: Figures = {}
        for label, call in self.calls.items():
            latency = self.mean_ms(call.run, self.iterations)
            bandwidth = call.size / latency / 1e6
            figures |= {
                f"{label}/latency_ms": latency,
                f"{label}/algbw_gb_per_s": bandwidth,
                f"{label}/busbw_gb_per_s": bandwidth * bus_factor(self.collective, self.trainer.world_size),
                f"{label}/bytes": call.size,
            }
        return figures


class OverlapBenchmark(RankBenchmark):
    def __init__(
        self,
        mode: Literal["sync", "async", "side_stream", "host_read"] = "async",
        size: int | str = "64MiB",
        width: int = 4096,
        products: int = 32,
        iterations: int = 10,
    ) -> None:
        """Compute, an all-to-all of its result, independent compute, and compute on what arrived.

        It reports `together_ms`, the two parts' `comm_alone_ms` and `compute_alone_ms`, and `hidden_share`.

        Args:
            mode: `sync` waits for the exchange at once, and `async` after the independent compute. `side_stream` runs
                it on a CUDA stream of its own. `host_read` is `async`, but first reads a value that arrived.
            size: Of a rank's buffer, in bytes or like 64KiB.
            width: Of the square matrices that are multiplied: bf16 on a GPU, and fp32 on a CPU.
            products: How many the independent compute is. Only as much of the exchange as they take can be hidden.
            iterations: Rounds in a step.
        """
        super().__init__()
        require_at_least(1, width=width, products=products, iterations=iterations)
        self.mode, self.size = mode, parse_size(size)
        self.width, self.products, self.iterations = width, products, iterations

    def workload(self) -> dict[str, Any]:
        return {"overlap": [size_label(self.size), self.width, self.products], "iterations": self.iterations}

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.mode == "side_stream" and self.trainer.strategy.root_device.type != "cuda":
            raise UsageError("A CPU has no streams. Choose model.mode from: sync, async, host_read.")

    def on_train_start(self) -> None:
        ranks, on_gpu, payloads = self.trainer.world_size, self.device.type == "cuda", Payloads(self.device)
        count = max(1, self.size // 4 // ranks)
        self.payload, self.expected = payloads.for_all([count] * ranks), payloads.from_all(self.global_rank, count)
        self.outgoing, self.incoming = torch.empty_like(self.payload), torch.empty_like(self.payload)
        dtype = torch.bfloat16 if on_gpu else torch.float32
        self.matrix = torch.randn(self.width, self.width, dtype=dtype, device=self.device)
        self.side_stream = torch.cuda.Stream(self.device) if on_gpu else None

    def prepare(self, step: int) -> Figures:
        for buffer in (self.outgoing, self.incoming):
            buffer.fill_(torch.nan)
        _require_intact(count_wrong(self._together(), self.expected), f"all_to_all ({self.mode})")
        return {
            "comm_alone_ms": self.mean_ms(self._exchange, self.iterations),
            "compute_alone_ms": self.mean_ms(self._compute_alone, self.iterations),
        }

    def measure(self, prepared: Figures) -> Figures:
        together = self.mean_ms(self._together, self.iterations)
        saved = prepared["comm_alone_ms"] + prepared["compute_alone_ms"] - together
        return {"together_ms": together, "hidden_share": saved / prepared["comm_alone_ms"]}

    def _together(self) -> Tensor:
        self._produce()
        if self.mode == "sync":
            self._exchange()
            self._multiply(self.products)
        elif self.mode == "side_stream":
            assert self.side_stream is not None
            main = torch.cuda.current_stream(self.device)
            self.side_stream.wait_stream(main)
            self._multiply(self.products)  # Queued first, as gloo's call holds the host up.
            with self.side_stream:
                self._exchange()
            main.wait_stream(self.side_stream)
        else:
            work = self._exchange(async_op=True)
            if self.mode == "host_read":
                work.wait()
                self.incoming[0].item()
            self._multiply(self.products)
            work.wait()
        return self._consume()

    def _compute_alone(self) -> None:
        self._produce()
        self._multiply(self.products)
        self._consume()

    def _exchange(self, async_op: bool = False) -> Any:
        return dist.all_to_all_single(self.incoming, self.outgoing, async_op=async_op)

    def _produce(self) -> None:
        self._multiply(1)
        self.outgoing.copy_(self.payload)

    def _consume(self) -> Tensor:
        arrived = self.incoming.clone()
        self._multiply(1)
        return arrived

    def _multiply(self, times: int) -> None:
        for _ in range(times):
            torch.mm(self.matrix, self.matrix)


def _require_intact(wrong_elements: int, what: str) -> None:
    if wrong_elements:
        raise RuntimeError(f"The {what} gave rank {dist.get_rank()} {wrong_elements:,} wrong element(s).")
