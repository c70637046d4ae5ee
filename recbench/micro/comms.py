"""Times collectives over sizes, and how much of an all-to-all hides behind compute.

Every result is checked: each collective has a payload whose right result every rank can work out for itself.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed.dist_data import KJTAllToAll, PooledEmbeddingsAllToAll

from recbench.errors import UsageError, require_at_least
from recbench.micro.base import Benchmark, Metrics
from recbench.parallel.mesh import ALL_GATHER, REDUCE_SCATTER

CollectiveName = Literal[
    "all_to_all", "all_to_all_skewed", "all_reduce", "all_gather", "reduce_scatter", "jagged", "pooled"
]
_UNITS = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "B": 1}
_LARGEST = 4 * 2**30
_PRIME = 8191  # Sums over 2,048 ranks are still exact in float32.
_FEATURES_A_RANK = 4
_LONGEST_BAG = 15
_POOLED_DIM = 128


class CollectiveBenchmark(Benchmark):
    distributed = True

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

    def prepare(self, step: int) -> Metrics:
        for label, call in self.calls.items():
            _require_intact(call.wrong_elements(), f"{self.collective} of {label}")
        return {}

    def measure(self, prepared: Metrics) -> Metrics:
        metrics: Metrics = {}
        for label, call in self.calls.items():
            latency = self.mean_ms(call.run, self.iterations)
            bandwidth = call.size / latency / 1e6
            metrics |= {
                f"{label}/latency_ms": latency,
                f"{label}/algbw_gb_per_s": bandwidth,
                f"{label}/busbw_gb_per_s": bandwidth * bus_factor(self.collective, self.trainer.world_size),
                f"{label}/bytes": call.size,
            }
        return metrics


class OverlapBenchmark(Benchmark):
    distributed = True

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
        count = payloads.share(self.size)
        self.payload, self.expected = payloads.for_all([count] * ranks), payloads.from_all(self.global_rank, count)
        self.outgoing, self.incoming = torch.empty_like(self.payload), torch.empty_like(self.payload)
        dtype = torch.bfloat16 if on_gpu else torch.float32
        self.matrix = torch.randn(self.width, self.width, dtype=dtype, device=self.device)
        self.side_stream = torch.cuda.Stream(self.device) if on_gpu else None

    def prepare(self, step: int) -> Metrics:
        for buffer in (self.outgoing, self.incoming):
            buffer.fill_(torch.nan)
        _require_intact(count_wrong(self._together(), self.expected), f"all_to_all ({self.mode})")
        return {
            "comm_alone_ms": self.mean_ms(self._exchange, self.iterations),
            "compute_alone_ms": self.mean_ms(self._compute_alone, self.iterations),
        }

    def measure(self, prepared: Metrics) -> Metrics:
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


class Call(NamedTuple):
    run: Callable[[], object]
    wrong_elements: Callable[[], int]
    """Runs it once, into a spoilt buffer, and counts them."""
    size: int
    """In bytes, as nccl-tests counts them: a rank's larger buffer."""


class Payloads:
    """Builds the calls. Sizes are rounded to a whole number of elements for each rank."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._rank, self._ranks = device, dist.get_rank(), dist.get_world_size()

    def all_to_all(self, size: int) -> Call:
        return self._all_to_all([self.share(size)] * self._ranks)

    def all_to_all_skewed(self, size: int) -> Call:
        """Every rank sends to rank r in proportion to 1/(r + 1), as to the holders of hot rows."""
        weights = [1 / (rank + 1) for rank in range(self._ranks)]
        return self._all_to_all([max(1, round(size / 4 * weight / sum(weights))) for weight in weights])

    def all_reduce(self, size: int) -> Call:
        count = max(1, size // 4)
        buffer = self.values(self._rank, 0, count)

        def wrong_elements() -> int:
            dist.all_reduce(buffer.copy_(self.values(self._rank, 0, count)))
            return count_wrong(buffer, self._sum_for(0, count))

        return Call(lambda: dist.all_reduce(buffer), wrong_elements, buffer.nbytes)

    def all_gather(self, size: int) -> Call:
        own = self.values(self._rank, 0, count := self.share(size))
        out = own.new_empty(count * self._ranks)
        return _call_into(out, lambda: ALL_GATHER(out, own), lambda: self.from_all(0, count), out.nbytes)

    def reduce_scatter(self, size: int) -> Call:
        own = self.for_all([count := self.share(size)] * self._ranks)
        out = own.new_empty(count)
        return _call_into(out, lambda: REDUCE_SCATTER(out, own), lambda: self._sum_for(self._rank, count), own.nbytes)

    def jagged(self, size: int) -> Call:
        """TorchRec's exchange of ids: the sizes, then the lengths and the values, which are put in order."""
        samples = max(1, size // (self._ranks * _FEATURES_A_RANK * (4 + 8 * (_LONGEST_BAG + 1) // 2)))
        features = range(self._ranks * _FEATURES_A_RANK)
        lengths, ids = self._bags([(self._rank, feature) for feature in features], samples)
        batch = KeyedJaggedTensor([f"f{feature}" for feature in features], ids, lengths=lengths).sync()
        exchange = KJTAllToAll(dist.group.WORLD, [_FEATURES_A_RANK] * self._ranks)

        def wrong_elements() -> int:
            own = features[self._rank * _FEATURES_A_RANK :][:_FEATURES_A_RANK]
            expected = self._bags([(source, feature) for feature in own for source in range(self._ranks)], samples)
            found = exchange(batch).wait().wait()
            return count_wrong(found.lengths(), expected[0]) + count_wrong(found.values(), expected[1])

        return Call(lambda: exchange(batch).wait().wait(), wrong_elements, lengths.nbytes + ids.nbytes)

    def pooled(self, size: int) -> Call:
        """TorchRec's exchange of pooled rows, with the copy that lays them side by side."""
        count = max(1, self.share(size) // _POOLED_DIM) * _POOLED_DIM
        own = self.for_all([count] * self._ranks).view(-1, _POOLED_DIM)
        exchange = PooledEmbeddingsAllToAll(dist.group.WORLD, [_POOLED_DIM] * self._ranks, self._device)

        def wrong_elements() -> int:
            by_source = self.from_all(self._rank, count).view(self._ranks, -1, _POOLED_DIM)
            return count_wrong(exchange(own).wait(), by_source.transpose(0, 1).flatten(1))

        return Call(lambda: exchange(own).wait(), wrong_elements, own.nbytes)

    def share(self, size: int) -> int:
        """The elements for each rank."""
        return max(1, size // 4 // self._ranks)

    def values(self, source: int, target: int, count: int) -> Tensor:
        """Whole numbers that tell their sender, receiver and place."""
        first = source * 131 + target * 1009
        return torch.arange(first, first + count, device=self._device).remainder_(_PRIME).float()

    def for_all(self, counts: list[int]) -> Tensor:
        return torch.cat([self.values(self._rank, target, count) for target, count in enumerate(counts)])

    def from_all(self, target: int, count: int) -> Tensor:
        return torch.cat([self.values(source, target, count) for source in range(self._ranks)])

    def _all_to_all(self, sent: list[int]) -> Call:
        own, count = self.for_all(sent), sent[self._rank]
        out = own.new_empty(count * self._ranks)
        splits = (None, None) if len(set(sent)) == 1 else ([count] * self._ranks, sent)
        return _call_into(
            out, lambda: dist.all_to_all_single(out, own, *splits), lambda: self.from_all(self._rank, count), own.nbytes
        )

    def _sum_for(self, target: int, count: int) -> Tensor:
        total = self.values(0, target, count)
        for source in range(1, self._ranks):
            total += self.values(source, target, count)
        return total

    def _bags(self, parts: list[tuple[int, int]], samples: int) -> tuple[Tensor, Tensor]:
        """The lengths and the ids of each (source, feature)."""
        lengths = [self.values(*part, samples).int() % _LONGEST_BAG + 1 for part in parts]
        ids = [self.values(*part, int(each.sum())).long() for part, each in zip(parts, lengths, strict=True)]
        return torch.cat(lengths), torch.cat(ids)


def bus_factor(collective: CollectiveName, ranks: int) -> float:
    """Bus bandwidth over algorithm bandwidth: the share of its buffer that a rank has to send."""
    return (2 if collective == "all_reduce" else 1) * (ranks - 1) / ranks


def count_wrong(found: Tensor, expected: Tensor) -> int:
    return int((found != expected).sum()) if found.shape == expected.shape else expected.numel()


def parse_size(size: int | str) -> int:
    found = re.fullmatch(rf"([0-9]{{1,12}}) ?({'|'.join(_UNITS)})?", str(size))
    if not found or not 0 < (count := int(found[1]) * _UNITS[found[2] or "B"]) <= _LARGEST:
        raise UsageError(f"A size is from 1B to 4GiB: a whole number of {', '.join(_UNITS)}. It cannot be {size!r}.")
    return count


def size_label(size: int) -> str:
    return next(f"{size // unit}{name}" for name, unit in _UNITS.items() if size % unit == 0)


def _call_into(out: Tensor, run: Callable[[], object], expected: Callable[[], Tensor], size: int) -> Call:
    def wrong_elements() -> int:
        out.fill_(torch.nan)
        run()
        return count_wrong(out, expected())

    return Call(run, wrong_elements, size)


def _require_intact(wrong_elements: int, what: str) -> None:
    if wrong_elements:
        raise RuntimeError(f"The {what} gave rank {dist.get_rank()} {wrong_elements:,} wrong element(s).")
