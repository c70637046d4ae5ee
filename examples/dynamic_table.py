"""A plain TorchRec model with a dynamic table beside a static one.

python examples/dynamic_table.py
torchrun --standalone --nproc-per-node 2 examples/dynamic_table.py --save checkpoint
python examples/dynamic_table.py --load checkpoint --steps 0
"""

import argparse
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor, nn

from recbench.embeddings import DynamicEmbeddingBagCollection, Frequency, TableOptimizer, sharders

# isort: split
# After recbench, which finds a build of FBGEMM that works on a machine without a GPU.
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

DIM, HOURS, BATCH_SIZE = 16, 24, 256


class ClickModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        meta = torch.device("meta")
        self.static = EmbeddingBagCollection([EmbeddingBagConfig(HOURS, DIM, "hour")], device=meta)
        self.dynamic = DynamicEmbeddingBagCollection(
            [EmbeddingBagConfig(num_embeddings=1000, embedding_dim=DIM, name="user")],  # Room for 1,000 users.
            device=meta,
            optimizer=TableOptimizer("adam", lr=0.05),
            eviction=Frequency(half_life=100),
        )
        self.head = nn.Linear(2 * DIM, 1)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        hour, user = self.static(batch.sparse_features), self.dynamic(batch.sparse_features)
        logits = self.head(torch.cat([hour.values(), user.values()], dim=1)).squeeze(1)
        loss = F.binary_cross_entropy_with_logits(logits, batch.labels)
        return loss, loss.detach()


def batches(count: int, seed: int) -> Iterator[Batch]:
    """A few users are common and most are rare. Their ids are 64-bit hashes, and half of them always click."""
    random = torch.Generator().manual_seed(seed)
    for _ in range(count):
        users = (20_000 ** torch.rand(BATCH_SIZE, generator=random)).long()
        hours = torch.randint(HOURS, (BATCH_SIZE,), generator=random)
        ids, lengths = torch.cat([hours, users * 0x2545F4914F6CDD1D]), torch.ones(2 * BATCH_SIZE, dtype=torch.int32)
        features = KeyedJaggedTensor.from_lengths_sync(["hour", "user"], ids, lengths)
        yield Batch(torch.empty(BATCH_SIZE, 0), features, (users % 2).float())


def join_ranks() -> torch.device:
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1")):
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--load", metavar="FOLDER", help="start from this checkpoint, of any number of ranks")
    parser.add_argument("--save", metavar="FOLDER")
    args = parser.parse_args()

    device = join_ranks()
    torch.manual_seed(0)
    model = DistributedModelParallel(ClickModel(), device=device, sharders=sharders())
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    dense_optimizer = KeyedOptimizerWrapper(dense, lambda weights: torch.optim.SGD(weights, lr=0.1))
    optimizer = CombinedOptimizer([model.fused_optimizer, dense_optimizer])

    if args.load:
        state = model.state_dict()
        dcp.load(state, checkpoint_id=args.load)
        model.load_state_dict(state)

    pipeline, data = TrainPipelineSparseDist(model, optimizer, device), batches(args.steps, seed=1 + dist.get_rank())
    for _ in range(args.steps):
        pipeline.progress(data)
    if args.steps:
        pipeline.detach()

    if args.save:
        dcp.save(model.state_dict(), checkpoint_id=args.save)

    model.eval()  # No id gets a row now, and those that have none read as zeros.
    with torch.no_grad():
        loss, _ = model(next(batches(1, seed=0)).to(device))
    if dist.get_rank() == 0:
        print(f"Loss on a held-out batch: {loss:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
