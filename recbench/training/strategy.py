"""The Lightning strategies: one that only joins the ranks, and one for TorchRec's DistributedModelParallel."""

import inspect
import os
import socket
import traceback
import warnings
from collections import Counter, OrderedDict
from collections.abc import Mapping
from contextlib import nullcontext
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, cast

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from torch import nn
from torch.optim import Optimizer
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper

from recbench.data import RecData
from recbench.errors import UsageError, require_at_least
from recbench.parallel.config import ContextParallel, TensorParallel, Transit
from recbench.parallel.dense import HeadSplit, Parallelism, SplitWeights
from recbench.parallel.mesh import Mesh, gather_objects, raising_on_all_ranks
from recbench.parallel.recommender import Recommender, ShardedRecommender
from recbench.parallel.sharding import Plan, Workload, check_shared_gpu, place_shards, plan_sharding
from recbench.supervisor.cluster import Cluster
from recbench.supervisor.node_defaults import node_defaults
from recbench.training import checkpoint as checkpoints
from recbench.training.checks import SHARDED, check_callbacks
from recbench.training.module import RecModule

# The backend's own timeout comes later, as NCCL's aborts the ranks that wait, and so hides the one that hangs.
_BACKEND_MARGIN = timedelta(seconds=30)


class RankStrategy(DDPStrategy):
    strategy_name = "ranks"

    def __init__(
        self,
        process_group_backend: Literal["gloo", "nccl"] | None = None,
        timeout: timedelta = timedelta(minutes=30),
        ranks_per_gpu: int = 1,
    ) -> None:
        """Runs a module on every rank, with DDPStrategy's launcher and process group but without DDP.

        Args:
            process_group_backend: Leave it out for NCCL on GPUs, and gloo on CPUs or shared GPUs.
            timeout: How long ranks wait for one that hangs.
            ranks_per_gpu: Ranks that share each of `trainer.devices`. It is for trying a config out, not for timing it.
        """
        require_at_least(1, ranks_per_gpu=ranks_per_gpu, timeout=timeout.total_seconds())
        self.ranks_per_gpu = ranks_per_gpu
        self.timeout = timeout
        backend = process_group_backend or ("gloo" if ranks_per_gpu > 1 else None)
        super().__init__(process_group_backend=backend, timeout=timeout + _BACKEND_MARGIN)

    @property
    def parallel_devices(self) -> list[torch.device] | None:
        return self._parallel_devices

    @parallel_devices.setter
    def parallel_devices(self, devices: list[torch.device] | None) -> None:
        if self.ranks_per_gpu > 1 and devices and devices[0].type != "cuda":
            raise UsageError("There is no GPU to share. Remove ranks_per_gpu, and set trainer.devices to the ranks.")
        self._parallel_devices = devices and [device for device in devices for _ in range(self.ranks_per_gpu)]

    def check(self) -> None:
        """Before any rank is started."""
        if self.root_device.type == "cpu" and self.process_group_backend == "nccl":
            raise UsageError("NCCL needs GPUs. Remove trainer.strategy.process_group_backend, or set it to gloo.")

    def setup_environment(self) -> None:
        self.check()
        os.environ["LOCAL_WORLD_SIZE"] = str(self.num_processes)  # TorchRec's only way to know.
        if self.ranks_per_gpu > 1 and self.process_group_backend == "nccl":
            self._pose_as_a_host()
        with node_defaults(self._cluster()) if self.num_nodes > 1 else nullcontext():
            super().setup_environment()

    def new_mesh(self, context: int = 1, tensor: int = 1) -> Mesh:
        return Mesh(self.world_size, context, tensor, self.timeout + _BACKEND_MARGIN)

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if self.world_size > 1 and not any(isinstance(each, EqualBatchCounts) for each in callbacks):
            callbacks.insert(0, EqualBatchCounts())
        # Lightning would tell the ranks of a SIGTERM before every step, and wait for the GPU to read the answer.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = _nothing  # type: ignore[method-assign]
        self.model_to_device()
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def teardown(self) -> None:
        # Lightning would now move the model to the CPU, which shards cannot be.
        assert self.accelerator is not None
        assert self.cluster_environment is not None
        self.cluster_environment.teardown()
        self.precision_plugin.teardown()
        self.accelerator.teardown()

    def _pose_as_a_host(self) -> None:
        """NCCL refuses two ranks of one host on one GPU. Those that it takes for other hosts, it joins by sockets."""
        os.environ.update(NCCL_HOSTID=f"{socket.gethostname()}-{self.local_rank}", NCCL_IB_DISABLE="1")
        if self.num_nodes == 1:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")

    def _cluster(self) -> Cluster:
        """As Lightning sees it, which knows more launchers than torchrun and srun."""
        found = self.cluster_environment
        assert found is not None
        self.set_world_ranks()
        ranks = self.global_rank, self.world_size, self.local_rank, self.num_processes
        return Cluster("Lightning", *ranks, found.main_address, found.main_port)


class ShardedStrategy(RankStrategy):
    strategy_name = SHARDED
    uses_ddp = True
    """Tells PerfCallback that the gradients are averaged by DDP, whose waits it can time."""

    def __init__(
        self,
        process_group_backend: Literal["gloo", "nccl"] | None = None,
        timeout: timedelta = timedelta(minutes=30),
        bucket_cap_mb: int = 25,
        find_unused_parameters: bool = False,
        ranks_per_gpu: int = 1,
        tensor_parallel: TensorParallel = TensorParallel(),
        context_parallel: ContextParallel = ContextParallel(),
        transit: Transit = Transit(),
    ) -> None:
        """Shards a RecModule's tables and replicates the rest, on any number of ranks.

        It keeps DDPStrategy's launcher and process group, but TorchRec does the wrapping in DDP.

        Args:
            process_group_backend: Leave it out for NCCL on GPUs, and gloo on CPUs or shared GPUs.
            timeout: How long ranks wait for one that hangs.
            bucket_cap_mb: The size of DDP's gradient buckets.
            find_unused_parameters: Needed if some dense weights get no gradient in some steps.
            ranks_per_gpu: Ranks that share each of `trainer.devices`. It is for trying a config out, not for timing it.
            tensor_parallel: Splits HSTU's heads over groups of ranks.
            context_parallel: Splits its sequences over groups of ranks.
            transit: The types in which rows and gradients travel between the ranks.
        """
        super().__init__(process_group_backend, timeout, ranks_per_gpu)
        self.parallelism, self.transit = Parallelism(tensor_parallel, context_parallel), transit
        self._replication = partial(
            DefaultDataParallelWrapper, bucket_cap_mb, static_graph=False, find_unused_parameters=find_unused_parameters
        )

    @property
    def module(self) -> RecModule:
        return cast(RecModule, self.lightning_module)

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True  # Before setup, the tables have no memory to load into.

    @cached_property
    def mesh(self) -> Mesh:
        return self.new_mesh(self.parallelism.context.size, self.parallelism.tensor.size)

    @property
    def split_weights(self) -> SplitWeights:
        assert self.module.sharded is not None
        return self.module.sharded.split_weights

    def connect(self, model: LightningModule) -> None:
        super().connect(model)
        if isinstance(model, RecModule):
            # Until `setup_environment`. Or Lightning would refuse accumulation and clipping, which the module does.
            model.automatic_optimization = True
            if stage := _stage_being_started():
                match_data(model, *stage)

    def plan(self, recommender: Recommender, data: RecData) -> Plan:
        self.parallelism.check(recommender.model, self.world_size)
        if self.ranks_per_gpu > 1 and self.process_group_backend == "gloo":
            check_shared_gpu(recommender.tables)
        workload = Workload(data.batch_size, data.looked_up_per_sample(recommender.model.distinct_inputs))
        return plan_sharding(recommender, self.root_device, self.world_size, self.num_processes, workload)

    def setup_environment(self) -> None:
        if isinstance(self.lightning_module, RecModule):
            self.module.automatic_optimization = False
            if self.module.trainer.state.fn == TrainerFn.FITTING:
                check_callbacks(self.module.trainer)  # They are set up before the module is.
        super().setup_environment()

    def setup_optimizers(self, trainer: Trainer) -> None:
        returned = self.module.configure_optimizers()
        self.optimizers, self.lr_scheduler_configs = self.module.learning_rates.configure(returned)
        # Lightning would inspect the signature of training_step in every step.
        if "batch_idx" in (loop := trainer.fit_loop.epoch_loop)._build_kwargs(OrderedDict(), None, 0):
            loop._build_kwargs = _step_arguments  # type: ignore[method-assign]

    def teardown(self) -> None:
        if isinstance(self.lightning_module, RecModule):
            self.module.learning_rates.close()
        super().teardown()

    def model_to_device(self) -> None:
        if self.module.sharded is None:  # A module that has been trained or evaluated before stays as it is.
            self.module.adopt_sharded(self._shard(self.module.recommender))
        for account in self.module.data.how_it_was_read():
            rank_zero_info(account)
        self.module.trained_ids = self.module.data.id_vocabulary() or self.module.trained_ids
        self.module._device = self.root_device  # Lightning sets it only in `to`, and shards cannot be moved.

    def process_dataloader(self, dataloader: Any) -> Any:
        self.module.data.check_loader(dataloader)
        return self.module.adopt_loader(dataloader) if self.module.trainer.training else dataloader

    def run_artifacts(self) -> dict[str, Any]:
        assert self.module.sharded is not None
        return {"sharding_plan": self.module.sharded.plan_description}

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self.split_weights.reshape_weights(self.module.recommender.model.state_dict(), HeadSplit.unshard)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self.split_weights.reshape_moments(super().optimizer_state(optimizer), optimizer, HeadSplit.unshard)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (state,), (optimizer,) = checkpoint["optimizer_states"], self.optimizers
        (saved_class,) = checkpoint.get("optimizer_class") or [type(optimizer).__name__]
        if saved_class != type(optimizer).__name__:
            if checkpoint.get("other_data"):
                return
            raise UsageError(f"The checkpoint's optimizer is {saved_class}. Resume with that one.")
        configured = optimizer.state_dict()["param_groups"]
        if checkpoint.get("other_data"):
            state = state | {"param_groups": configured}
        key = "initial_lr" if self.lr_scheduler_configs or self.module.learning_rates.dense else "lr"
        kept, given = ([each.get(key, each["lr"]) for each in groups] for groups in (state["param_groups"], configured))
        if kept != given:
            warnings.warn(
                f"A resumed run keeps its dense learning rate of {kept[0]:g}, not {given[0]:g}.", stacklevel=1
            )
        state = self.split_weights.reshape_moments(state, optimizer, HeadSplit.shard)
        super().load_optimizer_state_dict({"optimizer_states": [state]})

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        try:
            state = self.split_weights.reshape_weights(checkpoint["state_dict"], HeadSplit.shard)
            self.module.recommender.model.load_state_dict(state, strict=strict)
        except RuntimeError as error:
            raise UsageError(f"The checkpoint is of another model. Use the config that made it. {error}") from None

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        checkpoints.save(Path(filepath), checkpoint, self.module.recommender.tables, self.module.trained_ids)

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        if self.module.trained_ids and not checkpoints.has_vocabulary(Path(checkpoint_path)) and self.is_global_zero:
            warnings.warn(
                f"{checkpoint_path} has no vocabulary, so its ids cannot be checked against this data. It is right "
                "only for the file that it was trained on. Resume it there, and its next checkpoint will have one.",
                stacklevel=1,
            )
        checkpoint = checkpoints.load(Path(checkpoint_path), self.module.recommender.tables, weights_only is not False)
        if self.module.trainer.state.fn == TrainerFn.FITTING and "optimizer_states" not in checkpoint:
            raise UsageError(f"{checkpoint_path} was saved with save_weights_only, so it can only be evaluated.")
        return checkpoint

    def _shard(self, recommender: Recommender) -> ShardedRecommender:
        with raising_on_all_ranks():  # TorchRec's own way would leave the other ranks with a closed connection.
            first_ranks_plan = self.plan(recommender, self.module.data) if self.is_global_zero else None
        plan = cast(Plan, self.broadcast(first_ranks_plan))
        place_shards(plan, gather_objects(self.root_device))
        split_weights = self._split_dense_model(recommender.model.to(self.root_device))
        replication = self._replication(params_to_ignore=[f"model.{name}" for name in split_weights.splits])
        device, transit = self.root_device, self.transit
        return ShardedRecommender(recommender, plan, device, self.mesh, replication, split_weights, transit)

    def _split_dense_model(self, model: nn.Module) -> SplitWeights:
        if self.parallelism.tensor.size > 1:
            for weight in model.parameters():  # DDP does this too, but not for the weights that are split.
                dist.broadcast(weight.detach(), 0)
        if self.global_rank:  # Or ranks with tensors of one shape, such as a group's, would draw the same dropout.
            torch.manual_seed((torch.initial_seed() + self.global_rank) % 2**64)
        return self.parallelism.apply(model, self.mesh)


class EqualBatchCounts(Callback):
    """Refuses loaders of unequal lengths, whose ranks would wait for each other in different collectives."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _require_equal(trainer, "training", trainer.num_training_batches)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _require_equal(trainer, "validation", sum(trainer.num_val_batches))

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _require_equal(trainer, "test", sum(trainer.num_test_batches))


class UnequalBatches(UsageError):
    rank: int
    """The first whose count is the odd one."""


def _require_equal(trainer: Trainer, stage: str, count: float) -> None:
    own = torch.tensor(count, dtype=torch.float64, device=trainer.strategy.root_device)  # It may be infinite.
    gathered = [torch.empty_like(own) for _ in range(trainer.world_size)]
    dist.all_gather(gathered, own)
    counts = torch.stack(gathered).tolist()
    tally = Counter(counts)
    if len(tally) > 1:
        usual = max(tally, key=lambda each: (tally[each], each))
        rank = next(rank for rank, each in enumerate(counts) if each != usual)
        error = UnequalBatches(
            f"Rank {rank} has {counts[rank]:.0f} {stage} batches, and rank {counts.index(usual)} has {usual:.0f}. "
            f"Give every rank the same number, by dropping the rest or with a limit_*_batches of {min(counts):.0f}."
        )
        error.rank = rank
        raise error


def match_data(module: RecModule, stage: str, checkpoint_path: str | Path | None) -> None:
    """Before the data is read, so that it gives its ids the numbers that the model was trained with."""
    if checkpoint_path:
        module.trained_ids = checkpoints.read_vocabulary(Path(checkpoint_path))
    if hasattr(module, "recommender"):
        tables = {name: (spec.table, spec.rows) for name, spec in module.recommender.tables.specs.items()}
    else:
        tables = {name: (table, table.rows or 0) for name, table in module.tables.items()}
    rows = {name: None if table.dynamic else rows for name, (table, rows) in tables.items()}
    module.data.match_model(stage, rows, module.trained_ids, bool(checkpoint_path) and not module.trained_ids)


def _stage_being_started() -> tuple[str, str | Path | None] | None:
    """With its checkpoint. Lightning tells no hook which that is until the model has been built."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_qualname == "Trainer._run":
            return frame.f_locals["self"].state.fn.value, frame.f_locals["ckpt_path"]
    return None


def _step_arguments(kwargs: OrderedDict[str, Any], batch: Any, batch_idx: int) -> OrderedDict[str, Any]:
    return OrderedDict(kwargs, batch=batch, batch_idx=batch_idx)


def _nothing() -> None:
    pass
