"""DLRM, and HSTU's two tasks, as LightningModules."""

from collections.abc import Sequence
from typing import Any, Literal, cast

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from recbench.data import Batch, ClickBatch, ClickSchema, SequenceBatch, SequenceSchema, keyed_ids
from recbench.data.schema import ITEM
from recbench.data.vocabulary import for_output
from recbench.errors import UsageError, require_at_least
from recbench.kernels import Attention, LayerOps, default_attention, default_ops
from recbench.kernels.devices import load_product_kernels
from recbench.models.dlrm import DLRMConfig, DLRMModel
from recbench.models.hstu import HSTU, HSTUConfig, HSTULayer, HSTULayers, Recompute
from recbench.models.hstu_tasks import RankingModel, RetrievalModel, with_pool
from recbench.training import quality
from recbench.training.hooks import essential
from recbench.training.module import RecModule

_MAX_SCORES_IN_A_BATCH = 2**31
_BATCHES_SIZED = 8


class DLRM(RecModule):
    schema_type = ClickSchema

    def __init__(self, network: DLRMConfig = DLRMConfig(), **kwargs: Any) -> None:
        """Predicts clicks from dense features and bags of ids.

        Args:
            network: The dense part of the model.
        """
        super().__init__(**kwargs)
        self.network = network

    def build_model(self, schema: ClickSchema, dims: dict[str, int], device: torch.device) -> DLRMModel:
        return DLRMModel(self.network, schema.dense, dims, schema.tasks, narrow=self.fast.compile)

    def predictions(self, batch: ClickBatch) -> dict[str, Tensor]:
        return super().predictions(batch) | ({} if batch.weights is None else {"weights": batch.weights})


class HSTUModule(RecModule):
    schema_type = SequenceSchema

    def __init__(
        self,
        network: HSTUConfig = HSTUConfig(),
        attention: Attention | None = None,
        ops: LayerOps | None = None,
        recompute: Recompute = "none",
        **kwargs: Any,
    ) -> None:
        """What the two tasks share.

        Args:
            network: The encoder.
            attention: Leave it out for TritonAttention on a GPU, and BucketedAttention on a CPU.
            ops: The rest of each layer. Leave it out for FusedOps on a GPU, and PlainOps on a CPU.
            recompute: What the backward pass computes again, to save memory. `selective` is the norms, SiLUs and
                gate, and no matrix product. `layer` is everything.
        """
        super().__init__(**kwargs)
        self.network = network
        self.attention = attention
        self.ops = ops
        self.recompute = recompute

    def build_encoder(self, schema: SequenceSchema, dims: dict[str, int], device: torch.device) -> HSTU:
        network = self.network
        attention, ops = self.attention, self.ops or default_ops(device)
        if network.variant != "paper":
            attention = attention or default_attention(device)
            attention.check(device, network.head_dim)
        elif attention:
            raise UsageError("The paper's HSTU has its own attention, with a bias. Remove model.attention.")
        ops.check(device, network.width, network.heads * network.head_dim, self._compute_dtype())
        return HSTU(network, schema, dims, attention, ops, self.recompute)

    @essential
    def on_train_start(self) -> None:
        super().on_train_start()
        if self.device.type == "cuda":
            for linears, rows in self.product_rows().items():
                load_product_kernels(linears, *rows, self._compute_dtype())

    def product_rows(self) -> dict[nn.Module, tuple[int, int]]:
        """The linear layers whose number of rows varies, with the fewest and the most to expect."""
        model, first = self.recommender.model, range(min(_BATCHES_SIZED, self.data.batch_count("train")))
        tokens = {model.work(self.data.batch("train", 0, index)).tokens or 0 for index in first}
        if len(tokens) < 2:
            return {}
        # Wide enough for other batches, and for the head, which sees fewer rows.
        fewest, most = min(tokens) // 6, 3 * max(tokens) // 2
        if (size := self.sharded.mesh.tensor if self.sharded else 1) == 1:
            return {model: (fewest, most)}
        # Split layers see the tokens of their whole tensor group.
        layers = next(part for part in model.modules() if isinstance(part, HSTULayers))
        split = set(layers.modules())
        rest = nn.ModuleList(part for part in model.modules() if isinstance(part, nn.Linear) and part not in split)
        return {layers: (size * fewest, size * most), rest: (fewest, most)}

    def kernels(self) -> dict[str, Any]:
        layer = next(part for part in self.recommender.model.modules() if isinstance(part, HSTULayer))
        attention = layer.attention.describe(self.trainer.strategy.root_device, self._compute_dtype())
        return super().kernels() | attention | {"ops": type(layer.ops).__name__, "recompute": self.recompute}

    def _compute_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.trainer.precision == "bf16-mixed" else torch.float32


class HSTURanking(HSTUModule):
    def __init__(self, head: Sequence[int] = (512,), **kwargs: Any) -> None:
        """Predicts several labels for each candidate or item.

        Args:
            head: Hidden widths of the prediction MLP. A last layer with a logit for each task is added.
        """
        super().__init__(**kwargs)
        if not head or min(head) < 1:
            raise UsageError("model.head needs at least one layer, and every width must be positive.")
        self.head = list(head)

    def build_model(self, schema: SequenceSchema, dims: dict[str, int], device: torch.device) -> RankingModel:
        return RankingModel(self.build_encoder(schema, dims, device), self.head)

    def predictions(self, batch: SequenceBatch) -> dict[str, Tensor]:
        return super().predictions(batch) | ({} if batch.item_means is None else {"item_means": batch.item_means})


class HSTURetrieval(HSTUModule):
    def __init__(
        self,
        negatives: int = 128,
        temperature: float = 0.05,
        negatives_from: Literal["batch", "catalog"] = "batch",
        top_k: int = 10,
        **kwargs: Any,
    ) -> None:
        """Predicts the next item, and is judged by ranking the whole catalogue.

        Args:
            negatives: How many rivals the next item has in the softmax.
            temperature: Divides the cosine similarities.
            negatives_from: `batch` draws them from its distinct items, once for all its positions. `catalog` draws
                them from all items, for each position.
            top_k: How many items `recbench predict` gives each user.
        """
        super().__init__(**kwargs)
        require_at_least(1, negatives=negatives, top_k=top_k)
        require_at_least(1e-4, temperature=temperature)
        self.negatives = negatives
        self.temperature = temperature
        self.negatives_from = negatives_from
        self.top_k = top_k
        self._catalog: Tensor | None = None
        self._raw_items: pa.Array | None = None

    def build_model(self, schema: SequenceSchema, dims: dict[str, int], device: torch.device) -> RetrievalModel:
        if (
            self.data.batch_count("val")
            and (schema.item_count or 2**64) * self.data.batch_size > _MAX_SCORES_IN_A_BATCH
        ):
            raise UsageError(
                "Evaluation ranks every item for every sequence of a batch, and there are too many. "
                "Lower data.batch_size or the range of item ids, or set data.eval_batches to 0."
            )
        if self.negatives_from == "catalog" and schema.item_count is None:
            raise UsageError("The data does not say how many items there are. Set model.negatives_from to batch.")
        return RetrievalModel(self.build_encoder(schema, dims, device), dims[ITEM], self.negatives, self.temperature)

    def for_training(self, batch: SequenceBatch, index: int) -> Batch:
        if self.negatives_from == "batch":
            return batch
        rng = np.random.default_rng([self.data.seed, self.global_rank, self.current_epoch, index])
        batch = with_pool(batch, cast(SequenceSchema, self.data.schema).item_count or 0, rng)
        return batch.pin_memory() if self.device.type == "cuda" else batch

    def protocol(self) -> dict[str, str]:
        return super().protocol() | quality.RETRIEVAL_PROTOCOL

    def predictions(self, batch: SequenceBatch) -> dict[str, Tensor]:
        if batch.holdout is None:
            raise UsageError("Retrieval is judged on each sequence's next item. Give evaluation batches a `holdout`.")
        scores = self._scores(batch)
        ranks = quality.holdout_ranks(scores, batch.holdout)
        return {"ranks": ranks.where(scores.amax(dim=1).isfinite(), torch.nan)}  # Or a NaN model would score 0.

    def quality(self, **predictions: Tensor) -> dict[str, float]:
        self._catalog = None  # Training is about to change it.
        return quality.retrieval_quality(**predictions)

    def predict_step(self, batch: SequenceBatch, batch_idx: int) -> pa.Table:
        """Each user's best items of those not seen yet, a row for each."""
        if not batch_idx:
            self._catalog = None
            self._raw_items = for_output(self.trained_ids.ids[ITEM]) if self.trained_ids else None
        scores = self._scores(batch)
        assert self._catalog is not None
        scores.masked_fill_(~self._catalog.any(dim=1), -torch.inf)  # A dynamic table has no row for these.
        if batch.holdout is not None:
            scores[batch.holdout.seen[0], batch.holdout.seen[1]] = -torch.inf
        best, items = (each.cpu().numpy() for each in scores.topk(min(self.top_k, scores.shape[1])))
        if batch_idx == self.trainer.num_predict_batches[0] - 1:
            self._catalog = None
        quality.require_finite(best[best != -np.inf])
        sequences, places = np.nonzero(best != -np.inf)
        users = {name: keys.take(sequences) for name, keys in self.prediction_keys(batch_idx, len(best)).items()}
        items = items[sequences, places]
        named = items if self._raw_items is None else self._raw_items.take(items)
        return pa.table(users | {"rank": places + 1, ITEM: named, "score": best[sequences, places]})

    def _scores(self, batch: SequenceBatch) -> Tensor:
        model = self.recommender.model
        assert isinstance(model, RetrievalModel)
        if self._catalog is None:
            self._catalog = self._look_up_catalog(cast(SequenceSchema, self.data.schema))
        return model.score(batch, self.recommender.tables(batch), self._catalog)

    def _look_up_catalog(self, schema: SequenceSchema) -> Tensor:
        """Every item's row, fetched as one sequence."""
        counts = {feature.name: schema.item_count if feature.name == ITEM else 0 for feature in schema.features}
        ids = keyed_ids({name: (np.array([count]), np.arange(count or 0)) for name, count in counts.items()})
        return self.recommender.tables(Batch(ids=ids).to(self.device))[ITEM]
