"""DLRM, HSTU's two tasks and DLRMv4, as LightningModules."""

from collections.abc import Sequence
from typing import Any, Literal, cast

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from recbench.data import Batch, ClickBatch, ClickSchema, Schema, SequenceBatch, SequenceSchema, keyed_ids
from recbench.data.distinct import with_distinct_ids
from recbench.data.schema import ITEM
from recbench.data.vocabulary import for_output
from recbench.embeddings.config import resolve_tables
from recbench.embeddings.eviction import Recency, TimeToLive
from recbench.errors import UsageError, require_at_least
from recbench.kernels import Attention, LayerOps, default_attention, default_ops
from recbench.kernels.devices import load_product_kernels
from recbench.kernels.layer.products import fp8_passes
from recbench.models import Model
from recbench.models.dlrm import DLRMConfig, DLRMModel
from recbench.models.dlrmv4 import DLRMv4Config, DLRMv4Encoder, DLRMv4Model
from recbench.models.hstu import HSTU, Encoder, HSTUConfig, HSTULayer, HSTULayers, Recompute
from recbench.models.hstu_tasks import Ranker, RankingModel, RetrievalModel, with_pool
from recbench.training import quality
from recbench.training.hooks import essential
from recbench.training.module import RecModule

_MAX_SCORES_IN_A_BATCH = 2**31
_BATCHES_SIZED = 8
_BY_TIME = (Recency, TimeToLive)
"""The evictions that are known not to count sightings."""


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
        fp8: bool = False,
        **kwargs: Any,
    ) -> None:
        """What all models with HSTU's layers share.

        Args:
            network: The encoder.
            attention: Leave it out for TritonAttention on a GPU, and BucketedAttention on a CPU.
            ops: The rest of each layer. Leave it out for FusedOps on a GPU, and PlainOps on a CPU.
            recompute: What the backward pass computes again, to save memory. `selective` is the norms, SiLUs and
                gate, and no matrix product. `layer` is everything.
            fp8: Give the layers' two matrix products their operands in FP8, in both passes.
        """
        super().__init__(**kwargs)
        if fp8 and self.fast.cuda_graph:
            raise UsageError("FP8 cannot be replayed from a CUDA graph. Set model.fp8 or model.cuda_graph to false.")
        self.network = network
        self.attention = attention
        self.ops = ops
        self.recompute = recompute
        self.fp8 = fp8

    def build_encoder(self, schema: SequenceSchema, dims: dict[str, int], device: torch.device) -> HSTU:
        return HSTU(self.network, schema, dims, *self._checked_kernels(device), self.recompute, self.fp8)

    @essential
    def on_train_start(self) -> None:
        super().on_train_start()
        if self.device.type == "cuda":
            for linears, rows in self.product_rows().items():
                in_fp8 = self.fp8 and any(isinstance(part, HSTULayer) for part in linears.modules())
                load_product_kernels(linears, *rows, self._compute_dtype(), fp8_passes if in_fp8 else None)

    def product_rows(self) -> dict[nn.Module, tuple[int, int]]:
        """The linear layers whose number of rows varies, with the fewest and the most to expect."""
        model, first = self.recommender.model, range(min(_BATCHES_SIZED, self.data.batch_count("train")))
        tokens, others = zip(*(self._rows_in(self.data.batch("train", 0, index)) for index in first), strict=True)
        layers = next(part for part in model.modules() if isinstance(part, HSTULayers))
        inner = set(layers.modules())
        rest = nn.ModuleList(part for part in model.modules() if isinstance(part, nn.Linear) and part not in inner)
        rows = {rest: [count for counts in others for count in counts]}
        # Split layers see the tokens of their whole tensor group.
        rows[nn.ModuleList([layers, *self._products_of_keys()])] = [self._tensor_ranks * each for each in tokens]
        # Wide enough for other batches, and for the head, which sees fewer rows.
        return {part: (min(seen) // 6, 3 * max(seen) // 2) for part, seen in rows.items() if len(set(seen)) > 1}

    def kernels(self) -> dict[str, Any]:
        layer = next(part for part in self.recommender.model.modules() if isinstance(part, HSTULayer))
        attention = layer.attention.describe(self.trainer.strategy.root_device, self._compute_dtype())
        ops = {"ops": type(layer.ops).__name__, "recompute": self.recompute, "fp8": layer.fp8.enabled}
        return super().kernels() | attention | ops

    def _checked_kernels(self, device: torch.device) -> tuple[Any, LayerOps]:
        """The attention, unless the layers have their own, and the ops."""
        network, dtype = self.network, self._compute_dtype()
        attention, ops, inner = self.attention, self.ops or default_ops(device), network.heads * network.head_dim
        if network.variant != "paper":
            attention = attention or default_attention(device)
            attention.check(device, network.head_dim)
        elif attention:
            raise UsageError("The paper's HSTU has its own attention, with a bias. Remove model.attention.")
        ops.check(device, network.width, inner, dtype)
        if network.variant == "meta" and not ops.has_meta_variant:
            raise UsageError(
                f"{type(ops).__name__} does not say that it has Meta's variant of the layer. Have it follow "
                "`settings.meta` and set `has_meta_variant = True`, or remove model.ops."
            )
        if self.fp8:
            ops.check_fp8(device, network.width, inner // self._tensor_ranks, dtype)
        return attention, ops

    def _rows_in(self, batch: Any) -> tuple[int, list[int]]:
        """Those of the layers, and about those of the input MLPs and the head."""
        model = self.recommender.model
        tokens = model.work(batch).tokens or 0
        if not model.distinct_inputs:
            return tokens, [tokens]
        distinct: Any = with_distinct_ids(batch, model.distinct_inputs).ids
        return tokens, [max(distinct.length_per_key()), len(batch.labels)]

    def _products_of_keys(self) -> list[nn.Linear]:
        """Like those of last layers that give most tokens only their V and K."""
        encoders = [part for part in self.recommender.model.modules() if isinstance(part, Encoder)]
        weights = [cast(HSTULayer, each.layers[-1]).uvqk.weight for each in encoders if each.candidates_only]
        return [nn.utils.skip_init(nn.Linear, each.shape[1], len(each) // 2, device=each.device) for each in weights]

    @property
    def _tensor_ranks(self) -> int:
        return cast(Any, self.trainer.strategy).parallelism.tensor.size

    def _compute_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.trainer.precision == "bf16-mixed" else torch.float32


class RankingModule(HSTUModule):
    def __init__(self, candidates_only: bool | None = None, distinct_inputs: bool | None = None, **kwargs: Any) -> None:
        """What the rankers share. Both savings are exact. Leave them out to have them wherever they apply.

        Args:
            candidates_only: The last layer computes the candidates' queries and outputs, and no others.
            distinct_inputs: In training, look up and lift each distinct id of a batch once.
        """
        super().__init__(**kwargs)
        self.candidates_only = candidates_only
        self.distinct_inputs = distinct_inputs

    def predictions(self, batch: SequenceBatch) -> dict[str, Tensor]:
        return super().predictions(batch) | ({} if batch.item_means is None else {"item_means": batch.item_means})

    def kernels(self) -> dict[str, Any]:
        model = self.recommender.model
        candidates_only = any(isinstance(part, Encoder) and part.candidates_only for part in model.modules())
        return super().kernels() | {"candidates_only": candidates_only, "distinct_inputs": bool(model.distinct_inputs)}

    def configured_model(self, schema: Schema, dims: dict[str, int], device: torch.device) -> Model:
        model = super().configured_model(schema, dims, device)
        # Only its author knows whether the savings are exact for a subclass's model, so that has to ask for them.
        is_ours = self.build_model.__module__ == self.build_encoder.__module__ == __name__
        if not (is_ours or self.candidates_only or self.distinct_inputs):
            return model
        if not isinstance(encoder := getattr(model, "encoder", None), Encoder):
            raise UsageError(
                "This model has no HSTU `encoder`. Remove model.candidates_only and model.distinct_inputs."
            )

        if self.candidates_only and not encoder.schema.candidates:
            raise UsageError("The data has no candidates, so every item is scored. Remove model.candidates_only.")
        has_rows = self.attention is None or type(self.attention).of_rows is not Attention.of_rows
        by_default = is_ours and has_rows and encoder.schema.candidates
        encoder.candidates_only = by_default if self.candidates_only is None else self.candidates_only

        why_not = self._why_not_distinct({name for names in encoder.inputs for name in names})
        if self.distinct_inputs and why_not:
            raise UsageError(f"{why_not}, so a batch has to keep its repeated ids. Remove model.distinct_inputs.")
        if not why_not and (is_ours if self.distinct_inputs is None else self.distinct_inputs):
            model.distinct_inputs = encoder.inputs
        return model

    def _why_not_distinct(self, features: set[str]) -> str | None:
        if self.network.variant == "paper":
            return "The paper's HSTU takes its rows as its tokens"
        if self.fast.compile or self.fast.cuda_graph:
            return "model.compile and model.cuda_graph pad to a row for each item"
        for spec in resolve_tables(self.tables, self.data.schema, self.trainer.world_size):
            table = spec.table
            if spec.name in features and spec.weighted:
                return f"The feature {spec.name!r} has weights"
            if spec.name in features and (table.admit_after > 1 or type(table.eviction or Recency()) not in _BY_TIME):
                return f"{spec.setting} may admit or evict ids by how often it sees them"
        return None


class HSTURanking(RankingModule):
    def __init__(self, head: Sequence[int] = (512,), **kwargs: Any) -> None:
        """Predicts several labels for each candidate or item.

        Args:
            head: Hidden widths of the prediction MLP. A last layer with a logit for each task is added.
        """
        super().__init__(**kwargs)
        if not head or min(head) < 1:
            raise UsageError("model.head needs at least one layer, and every width must be positive.")
        self.head = list(head)

    def build_model(self, schema: SequenceSchema, dims: dict[str, int], device: torch.device) -> Ranker:
        return RankingModel(self.build_encoder(schema, dims, device), self.head)


class DLRMv4(RankingModule):
    def __init__(self, network: DLRMv4Config = DLRMv4Config(), **kwargs: Any) -> None:
        """MLPerf's HSTU ranker. It predicts each candidate's labels from the events before it.

        Args:
            network: The dense part of the model.
        """
        super().__init__(network=network.of_layers(), **kwargs)
        if (self.fast.compile or self.fast.cuda_graph) and not network.attention_divisor:
            raise UsageError(
                "DLRMv4 divides its attention by the batch's longest sequence, which a compiled or replayed step does "
                "not know. Set model.network.attention_divisor, or turn off model.compile and model.cuda_graph."
            )
        self.config = network

    def build_model(self, schema: SequenceSchema, dims: dict[str, int], device: torch.device) -> Ranker:
        encoder = DLRMv4Encoder(self.config, schema, dims, *self._checked_kernels(device), self.recompute, self.fp8)
        return DLRMv4Model(self.config, encoder, dims)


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
