"""The LightningModule that every model is wrapped in."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import count
from typing import Any, ClassVar, Literal, cast, get_args

import numpy as np
import pyarrow as pa
import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from recbench.data import Batch, RecData, Schema, SequenceSchema
from recbench.data.distinct import with_distinct_ids
from recbench.data.loader import SlotLoader
from recbench.data.vocabulary import Vocabulary
from recbench.embeddings import Table, TableOptimizer, Tables
from recbench.embeddings.config import resolve_tables
from recbench.embeddings.tables import TableKernelsName
from recbench.errors import UsageError, suggest
from recbench.models import Model
from recbench.parallel.balancer import Balancer
from recbench.parallel.config import DTYPES
from recbench.parallel.mesh import gather_objects
from recbench.parallel.recommender import Recommender, ShardedRecommender
from recbench.records import report, span
from recbench.training import quality
from recbench.training.checkpoint import (
    RandomState,
    batches_done,
    close_epoch,
    random_state,
    reopen_cut_epoch,
    restore_random_state,
)
from recbench.training.checks import check_balancing, check_trainer, limited
from recbench.training.fast_path import FastPath, FastSettings, GraphedPath
from recbench.training.hooks import KeepsHooks, QuickHooks, essential
from recbench.training.optimizers import Accumulation, BuildOptimizer, DenseOptimizer
from recbench.training.pipelines import (
    PIPELINES,
    BuildPipeline,
    LeanPipeline,
    Pipeline,
    PipelineName,
    build_pipeline,
    timed_batches,
)
from recbench.training.schedules import LearningRates, Schedule


class RecModule(KeepsHooks, QuickHooks, ABC):
    schema_type: ClassVar[type[Schema]]

    sharded: ShardedRecommender | None = None
    """From `adopt_sharded` on."""
    trained_ids: Vocabulary | None = None
    """What the tables' rows stand for, if the data is a log. The strategy sets it."""
    train_loader: DataLoader
    """From `adopt_loader` to the end of training."""
    chosen_optimizer: BuildOptimizer | None = None
    """From the command line's --optimizer. It replaces `dense_optimizer`."""

    def __init__(
        self,
        tables: dict[str, Table],
        pipeline: PipelineName | BuildPipeline = "base",
        optimizer: DenseOptimizer = DenseOptimizer(),
        table_optimizer: TableOptimizer = TableOptimizer(),
        inplace_copy: bool = False,
        balance: bool = False,
        select_by: str | None = None,
        select_better: Literal["less", "more"] | None = None,
        schedule: Schedule | None = None,
        table_schedule: Schedule | None = None,
        compile: bool = False,
        cuda_graph: bool = False,
        graph_sizes: list[int] | None = None,
        table_kernels: TableKernelsName | None = None,
        lookup_dtype: Literal["fp32", "bf16"] = "fp32",
    ) -> None:
        """Trains a model with its tables. Subclasses set `schema_type` and give `build_model`.

        Args:
            tables: The embedding tables, by the name of a feature of the data or of its group.
            pipeline: `base` copies the next batch during the step; `sparse_dist` also distributes its ids;
                `prefetch` also brings in its rows; `fused_sparse_dist` looks them up during the optimizer's step;
                `semi_sync` does so before the backward pass, which changes the losses. Or give a class of your own.
            optimizer: The optimizer of everything but the tables.
            table_optimizer: The optimizer of the tables.
            inplace_copy: Copy each batch to a GPU into memory of the compute stream, not of the copy stream.
            balance: Move samples between the ranks ahead of each step, so that all have the same FLOPs.
            select_by: A validation metric, such as val/ndcg_at_10. `fit` then also reports on the test split, for
                the weights that were best by it.
            select_better: Which way `select_by` is better. It is needed unless the name tells, as AUC or RMSE do.
            schedule: A warm-up and a decay of the learning rate.
            table_schedule: The same for the tables. Leave it out for their rate to rise and fall with the dense one.
            compile: Train the dense model under torch.compile.
            cuda_graph: Replay the dense passes and the optimizer from CUDA graphs, with the lookups where they can be.
            graph_sizes: The numbers of items or ids that batches are padded to for that. Leave it out for four sizes
                to each doubling.
            table_kernels: Whose kernels train the static tables on the device. Leave it out for recbench's under
                `cuda_graph` with one rank and the pipeline `base`, and otherwise FBGEMM's.
            lookup_dtype: The type in which the model gets its rows. The tables keep their own.
        """
        super().__init__()
        self.automatic_optimization = False
        self.tables = tables
        for setting, value, valid in (
            ("pipeline", "base" if callable(pipeline) else pipeline, PIPELINES),
            ("table_kernels", table_kernels or "fbgemm", get_args(TableKernelsName)),
            ("lookup_dtype", lookup_dtype, ("fp32", "bf16")),
        ):
            if value not in valid:
                raise UsageError(f"There is no {setting} {value!r}. {suggest(str(value), valid)}")
        self.pipeline_name: str = pipeline if isinstance(pipeline, str) else "custom"
        self._own_pipeline = None if isinstance(pipeline, str) else pipeline
        self.dense_optimizer = optimizer
        self.table_optimizer = table_optimizer
        self.inplace_copy = inplace_copy
        self.balance = balance
        self.fast = FastSettings(compile, cuda_graph, graph_sizes)
        self.table_kernels, self.lookup_dtype = table_kernels, lookup_dtype
        if select_better and not select_by:
            raise UsageError("model.select_better is the direction of model.select_by. Set that too, or neither.")
        self.selection = quality.Selection(select_by, select_better) if select_by else None
        self.learning_rates = LearningRates(schedule, table_schedule)
        self._accumulation: Accumulation | None = None
        self._balancer: Balancer | None = None
        self._fast_path: FastPath | None = None
        self._ran_fast: dict[str, Any] = {}
        self._pipeline: Pipeline | None = None
        self._batches: Iterator[Batch] | None = None
        self._ran_ahead: dict[str, Any] = {}
        self._resumed_random: list[RandomState] = []
        self._resumed_batches = 0
        self._clips = False
        self._predictions: list[dict[str, Tensor]] = []

    @abstractmethod
    def build_model(self, schema: Any, dims: dict[str, int], device: torch.device) -> Model:
        """`dims` is each feature's embedding width, and `device` where the model will run."""

    def for_training(self, batch: Any, index: int) -> Batch:
        """What a step trains on, from the epoch's batch of that index. Both are on the host."""
        return batch

    def predictions(self, batch: Any) -> dict[str, Tensor]:
        """What `quality` needs of an evaluation batch. By default, the model's logits and labels."""
        output = self.recommender(batch)
        return {"logits": output.logits, "labels": output.labels}

    def quality(self, **predictions: Tensor) -> dict[str, float]:
        return quality.click_quality(**predictions, task_names=self._task_names)

    def prediction_keys(self, batch_idx: int, count: int) -> dict[str, pa.Array]:
        """The data's, or else the number of the batch over all ranks, and each prediction's place in it."""
        batch = np.full(count, batch_idx * self.trainer.world_size + self.global_rank)
        keys = self.data.prediction_keys(batch_idx) or {"batch": pa.array(batch), "row": pa.array(np.arange(count))}
        if wrong := [name for name, column in keys.items() if len(column) != count]:
            raise UsageError(f"prediction_keys gives {len(keys[wrong[0]])} of {wrong[0]!r} for {count} predictions.")
        return keys

    def protocol(self) -> dict[str, str]:
        """How the quality is judged, for the run's record."""
        return quality.PROTOCOL | (self.selection.protocol() if self.selection else {})

    @property
    def data(self) -> RecData:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, RecData):
            raise UsageError(f"{type(self).__name__} takes its sizes from the data. Set `data` to a RecData.")
        return data

    def build_tables(self, seed: int, device: torch.device, ranks: int, batches_per_step: int = 1) -> Tables:
        schema = self.data.schema
        if not isinstance(schema, self.schema_type):
            raise UsageError(
                f"{type(self).__name__} needs data with a {self.schema_type.__name__}, and "
                f"{type(self.data).__name__} has a {type(schema).__name__}. Change the model or the data."
            )
        specs = resolve_tables(self.tables, schema, ranks)
        pipeline = PIPELINES.get(self.pipeline_name, Pipeline)
        in_graphs = self.fast.cuda_graph and ranks == 1 and not pipeline.runs_ahead
        choices = self.table_kernels or ("recbench" if in_graphs else "fbgemm"), DTYPES[self.lookup_dtype]
        tables = Tables(specs, schema.pooled, self.table_optimizer, seed, device, ranks, batches_per_step, *choices)
        pipeline.check(tables)
        return tables

    def configured_model(self, schema: Schema, dims: dict[str, int], device: torch.device) -> Model:
        """That of `build_model`, with the settings that hold whoever has built it."""
        return self.build_model(schema, dims, device)

    def build_recommender(self, seed: int) -> Recommender:
        device, ranks = self.trainer.strategy.root_device, self.trainer.world_size
        tables = self.build_tables(seed, device, ranks, self.trainer.accumulate_grad_batches)
        if tables.batches_per_step > 1 and self.trainer.state.fn in (None, "fit"):
            tables.check_accumulation()
        if self.inplace_copy and device.type != "cuda":
            warnings.warn("model.inplace_copy changes nothing on a CPU, where no batch is copied.", stacklevel=1)
        dims = {name: spec.dim for name, spec in tables.specs.items()}
        model = self.configured_model(self.data.schema, dims, device)
        if self.balance:
            check_balancing(model, self.data.schema, ranks)
        return Recommender(tables, model)

    @essential
    def setup(self, stage: str) -> None:
        check_trainer(self.trainer, self.data, stage)
        if stage == "fit":
            strategy: Any = self.trainer.strategy
            self.fast.check(strategy.root_device, splits_layers=strategy.parallelism.group_size > 1)
            self.learning_rates.check(endless=self.trainer.max_epochs == self.trainer.max_steps == -1)
        if self.selection and stage == "fit":
            self.selection.check(self.trainer, self.data)

    @essential
    def configure_model(self) -> None:
        if not hasattr(self, "recommender"):
            self.recommender = self.build_recommender(self.trainer.strategy.broadcast(torch.initial_seed()))

    def adopt_sharded(self, sharded: ShardedRecommender) -> None:
        """The strategy has sharded `recommender` in place, and hands over what wraps it."""
        vars(self)["sharded"] = sharded  # Not as a child module: it wraps one that already is.

    def adopt_loader(self, loader: DataLoader) -> range:
        """The pipeline reads ahead, so the module takes the training loader, and Lightning gets the step numbers."""
        self.train_loader = loader
        return range(len(loader))

    def configure_optimizers(self) -> Optimizer:
        return (self.chosen_optimizer or self.dense_optimizer.build)(self.recommender.model.parameters())

    def clip_gradients(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Lightning's own would take the norm of a split weight from one rank's part, and refuses fused optimizers."""
        assert self.sharded is not None
        limit = gradient_clip_val or self.trainer.gradient_clip_val or 0
        algorithm = (gradient_clip_algorithm or self.trainer.gradient_clip_algorithm or "norm").lower()
        if algorithm not in ("norm", "value"):
            raise UsageError(f"gradient_clip_algorithm is norm or value, not {algorithm!r}.")
        weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
        if limit <= 0 or not weights:
            return
        if algorithm == "value":
            nn.utils.clip_grad_value_(weights, limit)
        else:
            nn.utils.clip_grads_with_norm_(weights, limit, self.sharded.split_weights.gradient_norm(weights))

    def run_artifacts(self) -> dict[str, Any]:
        return {"kernels": self.kernels()} | ({"protocol": self.protocol()} if self.data.batch_count("val") else {})

    def kernels(self) -> dict[str, Any]:
        """What really runs, for the run's record."""
        stores = self.recommender.tables.stores()
        return {
            "pipeline": self.pipeline_name,
            **self._ran_ahead,
            "inplace_copy": self.inplace_copy and self.device.type == "cuda",
            **({"balancer": "karmarkar_karp"} if self._balances else {}),
            **(self._fast_path.describe() if self._fast_path else self._ran_fast),
            "table_optimizer": self.table_optimizer.name,
            **({"lookup_dtype": self.lookup_dtype} if self.lookup_dtype != "fp32" else {}),
            **({"stores": stores[0].kernels.name} if stores else {}),
        }

    @essential
    def on_train_start(self) -> None:
        assert self.sharded is not None
        # Lightning's wrapper of the optimizer, through which it counts steps.
        optimizer: Any = self.optimizers()
        self._clips = bool(self.trainer.gradient_clip_val) or is_overridden("configure_gradient_clipping", self)
        self._accumulation = None
        if self.trainer.accumulate_grad_batches > 1:
            self.recommender.tables.check_accumulation()
            optimizer = self._accumulation = Accumulation(self.sharded, optimizer)
        self._pipeline = self._build_pipeline(optimizer)
        self._start_fast_path(self._pipeline.runs_ahead)
        self.learning_rates.start(self, self.recommender.tables)
        if self._balances:
            schema = cast(SequenceSchema, self.data.schema)
            self._balancer = Balancer(self.sharded.mesh, self.recommender.model, schema, self.device)
        self._leave_repeats_to_workers()

    @essential
    def training_step(self, _: int, batch_idx: int) -> Tensor:
        """Lightning only counts here: see `adopt_loader`."""
        if self._batches is None:
            self._start_epoch_at(batch_idx)
        ends_epoch = batch_idx + 1 == self.trainer.num_training_batches
        ends_step = ends_epoch or (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0
        self.learning_rates.before_batch()
        loss = self._train_batch(ends_step)
        if ends_step:
            self.learning_rates.after_step(ends_epoch)
        return loss

    @essential
    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if self._clips:
            trainer = self.trainer
            self.configure_gradient_clipping(optimizer, trainer.gradient_clip_val, trainer.gradient_clip_algorithm)

    @essential
    def on_train_epoch_end(self) -> None:
        self._batches = None
        for store in self.recommender.tables.stores():
            store.end_epoch()
        self.learning_rates.after_epoch()

    @essential
    def on_train_end(self) -> None:
        if self._pipeline:
            self._pipeline.pause()
        if self._balancer:
            self._balancer.close()
        if self.selection:
            self.selection.warn_if_none_chosen()
        self.learning_rates.after_training()
        self._end_fast_path()
        self._pipeline = self._batches = self._balancer = None
        del self.train_loader  # Stops its workers now. Left to the garbage collector, each takes five seconds.

    @essential
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Within a step, no weight has changed yet. So a resumed run trains its batches again, for their gradients.
        unfinished = self._accumulation if self._accumulation and self._accumulation.terms else None
        checkpoint["accumulated_batches"] = len(unfinished.terms) if unfinished else 0
        checkpoint["random_states"] = gather_objects(
            unfinished.random_state if unfinished else random_state(self.device)
        )
        checkpoint["training_digest"] = self.data.training_digest
        checkpoint["optimizer_class"] = [type(each).__name__ for each in self.trainer.optimizers]
        checkpoint["learning_rates"] = self.learning_rates.state_dict()
        checkpoint["selection"] = {self.selection.metric: self.selection.chosen} if self.selection else {}
        reopen_cut_epoch(checkpoint, self.trainer.num_training_batches)

    @essential
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.trainer.state.fn == "fit" and "loops" in checkpoint:
            self._adapt_to_data(checkpoint)
        self._resumed_random = checkpoint.get("random_states", [])
        self._resumed_batches = checkpoint.get("accumulated_batches", 0)
        self.learning_rates.load_state_dict(checkpoint.get("learning_rates", {}))
        if self.selection:
            self.selection.chosen = checkpoint.get("selection", {}).get(self.selection.metric, {})

    @essential
    def on_validation_start(self) -> None:
        if self._pipeline:
            self._pipeline.pause()

    @essential
    def on_validation_end(self) -> None:
        if self._pipeline:
            self._pipeline.resume()

    def validation_step(self, batch: Batch) -> None:
        self._predictions.append({name: values.cpu() for name, values in self.predictions(batch).items()})

    def test_step(self, batch: Batch) -> None:
        self.validation_step(batch)

    def predict_step(self, batch: Any, batch_idx: int) -> pa.Table:
        """The probability of each task's label."""
        if (logits := self.predictions(batch).get("logits")) is None:
            raise UsageError(f"{type(self).__name__} gives no logits to write. Give it a predict_step.")
        scores = quality.require_finite(logits.float().sigmoid().cpu().numpy())
        tasks = self._task_names or range(getattr(self.data.schema, "tasks", 1))
        names = ["score"] if len(tasks) < 2 else [f"score_{task}" for task in tasks]
        columns = self.prediction_keys(batch_idx, len(scores))
        columns = {name + "_" * (name in names): keys for name, keys in columns.items()}
        return pa.table(columns | dict(zip(names, scores.reshape(len(scores), len(names)).T, strict=True)))

    @essential
    def on_validation_epoch_end(self) -> None:
        results = self._quality_so_far("val")
        if self.selection and self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            results |= self.selection.consider(results, self.global_step, self._test_now)
        self._log_quality(results)

    @essential
    def on_test_epoch_end(self) -> None:
        self._log_quality(self._quality_so_far("test"))

    def _adapt_to_data(self, checkpoint: dict[str, Any]) -> None:
        """On other data, only what was learned carries over. The recipe starts afresh, as the config gives it."""
        trainer, trained_on = self.trainer, checkpoint.get("training_digest")
        if trained_on in (None, self.data.training_digest):
            if batches_done(checkpoint) > limited(self.data.batch_count("train"), trainer.limit_train_batches):
                close_epoch(checkpoint)
            return
        step, epochs = checkpoint["global_step"], close_epoch(checkpoint)
        if 0 <= (trainer.max_epochs or -1) <= epochs or 0 <= trainer.max_steps <= step:
            raise UsageError(
                f"The checkpoint has done {epochs} epoch(s) and {step} step(s), and Lightning counts on from there. "
                "Raise trainer.max_epochs or max_steps, or nothing of the new data would be trained."
            )
        warnings.warn("The data is not the checkpoint's, so a new epoch starts, with the config's rates.", stacklevel=1)
        checkpoint.update(learning_rates={"start": (step, epochs)}, lr_schedulers=[], selection={}, other_data=True)

    def _test_now(self, batches: int) -> dict[str, float]:
        with self.trainer.precision_plugin.test_step_context():
            for index in range(batches):
                self.test_step(self.data.checked_batch("test", 0, index).to(self.device))
        return self._quality_so_far("test")

    def _quality_so_far(self, split: str) -> dict[str, float]:
        self.recommender.tables.after_evaluation()
        predictions, self._predictions = self._predictions, []
        if not predictions:  # A subclass has its own validation_step.
            return {}
        return {f"{split}/{name}": value for name, value in self.quality(**quality.gather(predictions)).items()}

    def _log_quality(self, results: dict[str, float]) -> None:
        self.log_dict(results, prog_bar=True, sync_dist=True, reduce_fx="max")  # All ranks agree. A mean would round.

    @property
    def _task_names(self) -> tuple[str, ...]:
        return getattr(self.data.schema, "task_names", ())

    @property
    def _balances(self) -> bool:
        return self.balance and self.trainer.world_size > 1

    def _build_pipeline(self, optimizer: Optimizer) -> Pipeline:
        assert self.sharded is not None
        lean = self.fast.cuda_graph and self.pipeline_name == "base"
        build = self._own_pipeline or (LeanPipeline if lean else PIPELINES[self.pipeline_name])
        pipeline = build_pipeline(build, self.sharded, optimizer)
        if self._own_pipeline:
            self.pipeline_name = f"{type(pipeline).__module__}.{type(pipeline).__qualname__}"
            pipeline.check(self.recommender.tables)
        pipeline.connect(self.sharded, self._backward, self.inplace_copy)
        return pipeline

    def _start_fast_path(self, runs_ahead: bool) -> None:
        if self.fast.cuda_graph:
            self._fast_path = GraphedPath(self.recommender, self.fast, self.trainer.optimizers[0], runs_ahead)
        elif self.fast.compile:
            self._fast_path = FastPath(self.recommender, self.fast)
        self.recommender.fast_path = self._fast_path

    def _end_fast_path(self) -> None:
        if self._fast_path:
            self._ran_fast = self._fast_path.describe()
            self._fast_path.close()
        self._fast_path = self.recommender.fast_path = None

    def _start_epoch_at(self, batch_idx: int) -> None:
        assert self._pipeline is not None
        again = min(self._resumed_batches, batch_idx) if self._accumulation else 0
        restore_random_state(self._resumed_random, self.device)
        self._resumed_random, self._resumed_batches = [], 0
        if self._accumulation:
            self._accumulation.terms.clear()  # Of an epoch that was cut short.
        self._pipeline.start_epoch(self.global_step)
        self._batches = self._training_batches(batch_idx - again, self._epoch_end(batch_idx))
        for _ in range(again):
            self._train_batch(ends_step=False)

    def _train_batch(self, ends_step: bool) -> Tensor:
        assert self._pipeline is not None
        assert self._batches is not None
        with self._accumulation.batch(ends_step) if self._accumulation else nullcontext():
            batch, loss = self._pipeline.train_batch(self._batches)
        if self._balancer:
            self._balancer.report_trained()
        self._ran_ahead = self._ran_ahead or self._pipeline.describe()
        work = self.recommender.model.work(batch)
        report(**{name: amount for name, amount in work._asdict().items() if amount is not None})
        return loss

    def _training_batches(self, start: int, stop: int) -> Iterator[Batch]:
        batches = timed_batches(self.train_loader, self.current_epoch, start, stop)
        batches = map(self.for_training, self._balancer.balanced(batches) if self._balancer else batches, count(start))
        return map(self._without_repeats, batches) if self.recommender.model.distinct_inputs else batches

    def _leave_repeats_to_workers(self) -> None:
        """Unless batches are changed after the loader, which needs each sequence's own ids."""
        loader, groups = self.train_loader, self.recommender.model.distinct_inputs
        is_changed = self._balancer or is_overridden("for_training", self, RecModule)
        if groups and isinstance(loader, SlotLoader) and loader.num_workers and not is_changed:
            self.train_loader = loader.then(partial(with_distinct_ids, groups=groups))

    def _without_repeats(self, batch: Any) -> Batch:
        if batch.distinct is not None:
            return batch
        with span("data"):
            batch = with_distinct_ids(batch, self.recommender.model.distinct_inputs)
            return batch.pin_memory() if self.device.type == "cuda" else batch

    def _epoch_end(self, batch_idx: int) -> int:
        """Where Lightning will stop, so that no batch is fetched and then left untrained."""
        end, max_steps = int(self.trainer.num_training_batches), self.trainer.max_steps
        per_step = self.trainer.accumulate_grad_batches
        return end if max_steps < 0 else min(end, (batch_idx // per_step + max_steps - self.global_step) * per_step)

    def _backward(self, loss: Tensor) -> None:
        # Lightning's autocast spans the whole step, but must not change the backward pass's dtypes.
        # A rank has one device, so autograd's thread for it would only cost two hand-overs.
        with torch.autocast(loss.device.type, enabled=False), torch.autograd.set_multithreading_enabled(False):
            self.manual_backward(self._accumulation.weighted(loss) if self._accumulation else loss)
        assert self.sharded is not None
        self.sharded.split_weights.after_backward()
        if not self._accumulation:
            self.recommender.tables.after_backward()
