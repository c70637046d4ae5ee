"""The Lightning strategy for TorchRec's DistributedModelParallel."""

from collections.abc import Mapping
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from lightning.pytorch.trainer.states import TrainerFn
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper

from recbench.data import RecData
from recbench.errors import UsageError
from recbench.monitor.waits import timing_collective_waits
from recbench.parallel.estimates import Workload
from recbench.parallel.launch import RankStrategy
from recbench.parallel.plan import Plan, plan_sharding
from recbench.parallel.sharded import Recommender, ShardedRecommender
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
    ) -> None:
        """Shards a RecModule's tables and replicates the rest, on any number of ranks.

        It keeps DDPStrategy's launcher and process group, but TorchRec does the wrapping in DDP.

        Args:
            process_group_backend: Leave it out for NCCL on GPUs, and gloo on CPUs.
            timeout: How long a collective may take.
            bucket_cap_mb: The size of DDP's gradient buckets.
            find_unused_parameters: Needed if some dense weights get no gradient in some steps.
        """
        super().__init__(process_group_backend, timeout, ranks_per_gpu)
        self._replication = DefaultDataParallelWrapper(
            bucket_cap_mb, static_graph=False, find_unused_parameters=find_unused_parameters
        )
        self._while_training = ExitStack()

    @property
    def module(self) -> "RecModule":
        return cast("RecModule", self.lightning_module)

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True  # Before setup, the tables have no memory to load into.

    def plan(self, recommender: Recommender, data: RecData) -> Plan:
        workload = Workload(data.batch_size, data.ids_per_sample)
        return plan_sharding(recommender, self.root_device, self.world_size, self.num_processes, workload)

    def model_to_device(self) -> None:
        module = self.module
        if module.sharded is None:
            sharded = ShardedRecommender(module.recommender, self._agreed_plan(), self.root_device, self._replication)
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
        return self.module.recommender.model.state_dict()

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        try:
            self.module.recommender.model.load_state_dict(checkpoint["state_dict"], strict=strict)
        except RuntimeError as error:
            raise UsageError(f"The checkpoint is of another model. Use the config that made it. {error}") from None

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        checkpoints.save(Path(filepath), checkpoint, self.module.recommender.tables)

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint = checkpoints.load(Path(checkpoint_path), self.module.recommender.tables, weights_only is not False)
        if self.module.trainer.state.fn == TrainerFn.FITTING and "optimizer_states" not in checkpoint:
            raise UsageError(f"{checkpoint_path} was saved with save_weights_only, so it can only be evaluated.")
        return checkpoint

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
