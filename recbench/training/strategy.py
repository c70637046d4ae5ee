"""The Lightning strategy for TorchRec's DistributedModelParallel."""

from collections.abc import Mapping
from contextlib import ExitStack
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

import torch
import torch.distributed as dist
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper

from recbench.data import RecData
from recbench.errors import UsageError
from recbench.monitor.waits import timing_collective_waits
from recbench.parallel.config import ContextParallel, TensorParallel
from recbench.parallel.dense import Parallelism, SplitWeights
from recbench.parallel.estimates import Workload
from recbench.parallel.launch import RankStrategy
from recbench.parallel.mesh import Mesh
from recbench.parallel.plan import Plan, check_shared_gpu, plan_sharding
from recbench.parallel.sharded import Recommender, ShardedRecommender
from recbench.parallel.tensor import Cut
from recbench.training import checkpoint as checkpoints

if TYPE_CHECKING:
    from recbench.training.module import RecModule


class ShardedStrategy(RankStrategy):
    strategy_name = "sharded"

    def __init__(
        self,
        process_group_backend: Literal["gloo", "nccl"] | None = None,
        timeout: timedelta = timedelta(minutes=30),
        bucket_cap_mb: int = 25,
        find_unused_parameters: bool = False,
        ranks_per_gpu: int = 1,
        tensor_parallel: TensorParallel = TensorParallel(),
        context_parallel: ContextParallel = ContextParallel(),
    ) -> None:
        """Shards a RecModule's tables and replicates the rest, on any number of ranks.

        It keeps DDPStrategy's launcher and process group, but TorchRec does the wrapping in DDP.

        Args:
            process_group_backend: Leave it out for NCCL on GPUs, and gloo on CPUs.
            timeout: How long ranks wait for one that hangs.
            bucket_cap_mb: The size of DDP's gradient buckets.
            find_unused_parameters: Needed if some dense weights get no gradient in some steps.
            ranks_per_gpu: Ranks that share each of `trainer.devices`. It is for trying a config out, not for timing it.
            tensor_parallel: Splits HSTU's heads over groups of ranks.
            context_parallel: Splits its sequences over groups of ranks.
        """
        super().__init__(process_group_backend, timeout, ranks_per_gpu)
        self.parallelism = Parallelism(tensor_parallel, context_parallel)
        self._replication = partial(
            DefaultDataParallelWrapper, bucket_cap_mb, static_graph=False, find_unused_parameters=find_unused_parameters
        )
        self._while_training = ExitStack()

    @property
    def module(self) -> "RecModule":
        return cast("RecModule", self.lightning_module)

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True  # Before setup, the tables have no memory to load into.

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(self.world_size, self.parallelism.context.size, self.parallelism.tensor.size, self.timeout)

    @property
    def split_weights(self) -> SplitWeights:
        assert self.module.sharded is not None
        return self.module.sharded.split_weights

    def plan(self, recommender: Recommender, data: RecData) -> Plan:
        self.parallelism.check(recommender.model, self.world_size)
        if self.ranks_per_gpu > 1:
            check_shared_gpu(recommender.tables)
        workload = Workload(data.batch_size, data.ids_per_sample)
        return plan_sharding(recommender, self.root_device, self.world_size, self.num_processes, workload)

    def model_to_device(self) -> None:
        module = self.module
        if module.sharded is None:
            plan, split = self._agreed_plan(), self._split_dense_model()
            replication = self._replication(params_to_ignore=[f"model.{name}" for name in split.cuts])
            sharded = ShardedRecommender(module.recommender, plan, self.root_device, replication, split)
            vars(module)["sharded"] = sharded  # Not as a child module: it wraps one that already is.
        module._device = self.root_device

    def process_dataloader(self, dataloader: Any) -> Any:
        """In training, the module gets the loader and Lightning gets the step numbers."""
        if not self.module.trainer.training:
            return dataloader
        self.module.train_loader = dataloader
        return range(len(dataloader))

    def on_train_start(self) -> None:
        if self.world_size > 1:
            self._while_training.enter_context(timing_collective_waits())

    def teardown(self) -> None:
        self._while_training.close()
        super().teardown()

    def run_artifacts(self) -> dict[str, Any]:
        assert self.module.sharded is not None
        return {"sharding_plan": self.module.sharded.plan_description}

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self.split_weights.reshape_weights(self.module.recommender.model.state_dict(), Cut.unshard)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self.split_weights.reshape_moments(super().optimizer_state(optimizer), optimizer, Cut.unshard)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        saved = zip(checkpoint["optimizer_states"], self.optimizers, strict=True)
        states = [self.split_weights.reshape_moments(state, optimizer, Cut.shard) for state, optimizer in saved]
        super().load_optimizer_state_dict({"optimizer_states": states})

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        try:
            state = self.split_weights.reshape_weights(checkpoint["state_dict"], Cut.shard)
            self.module.recommender.model.load_state_dict(state, strict=strict)
        except RuntimeError as error:
            raise UsageError(f"The checkpoint is of another model. Use the config that made it. {error}") from None

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        checkpoints.save(Path(filepath), checkpoint, self.module.recommender.tables)

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint = checkpoints.load(Path(checkpoint_path), self.module.recommender.tables, weights_only is not False)
        if self.module.trainer.state.fn == TrainerFn.FITTING and "optimizer_states" not in checkpoint:
            raise UsageError(f"{checkpoint_path} was saved with save_weights_only, so it can only be evaluated.")
        return checkpoint

    def _split_dense_model(self) -> SplitWeights:
        model = self.module.recommender.model.to(self.root_device)
        if self.parallelism.tensor.size > 1:
            for weight in model.parameters():  # DDP does this too, but not for the weights that are split.
                dist.broadcast(weight.detach(), 0)
        if self.global_rank:  # Or ranks with tensors of one shape, such as a group's, would draw the same dropout.
            torch.manual_seed((torch.initial_seed() + self.global_rank) % 2**64)
        return self.parallelism.apply(model, self.mesh)

    def _agreed_plan(self) -> Plan:
        """Rank 0's plan, or its error: TorchRec would leave the other ranks with a closed connection."""
        outcome: Plan | UsageError | None = None
        if self.is_global_zero:
            try:
                outcome = self.plan(self.module.recommender, self.module.data)
            except UsageError as error:
                outcome = error
        outcome = self.broadcast(outcome)
        if isinstance(outcome, UsageError):
            raise outcome
        assert outcome is not None
        return outcome
