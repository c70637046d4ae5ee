"""TorchRec's own DLRM under its own pipeline, on random data. Three lines, which are marked, record it.

python examples/torchrec_dlrm.py
torchrun --standalone --nproc-per-node=2 examples/torchrec_dlrm.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.datasets.random import RandomRecDataset
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from recbench import Recorder  # 1

FEATURES, ROWS, DIM, DENSE_FEATURES = [f"feature_{number}" for number in range(8)], 100_000, 32, 13


def join_ranks() -> torch.device:
    on_gpu = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl" if on_gpu else "gloo", **alone)
    return device


def build_pipeline(width: int, device: torch.device) -> TrainPipelineSparseDist:
    configs = [EmbeddingBagConfig(ROWS, DIM, name=f"{name}_table", feature_names=[name]) for name in FEATURES]
    tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": 0.01})
    dlrm = DLRM(tables, DENSE_FEATURES, [width, DIM], [width, width, 1], dense_device=device)
    model = DistributedModelParallel(DLRMTrain(dlrm), device=device)
    dense_weights = dict(in_backward_optimizer_filter(model.named_parameters()))
    dense_optimizer = KeyedOptimizerWrapper(dense_weights, lambda weights: torch.optim.SGD(weights, lr=0.01))
    return TrainPipelineSparseDist(model, CombinedOptimizer([model.fused_optimizer, dense_optimizer]), device)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()

    pipeline = build_pipeline(args.width, join_ranks())
    data = RandomRecDataset(FEATURES, args.batch_size, hash_size=ROWS, ids_per_feature=4, num_dense=DENSE_FEATURES)
    batches = iter(data)
    with Recorder(experiment="torchrec_dlrm", params=args) as recorder:  # 2
        for _ in range(args.steps):
            loss, _logits, labels = pipeline.progress(batches)
            recorder.step(samples=len(labels), loss=loss)  # 3


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
