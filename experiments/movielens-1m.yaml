description: The paper's HSTU on MovieLens 1M, with the published recipe, a wider one, and the first in CUDA graphs; and NVIDIA's in bf16 and FP8. It downloads the data, or takes DATA=PATH.
repeats: 1

base:
  trainer: {devices: 1, max_epochs: 101, check_val_every_n_epoch: 10, enable_checkpointing: false}
  model:
    class_path: recbench.training.HSTURetrieval
    init_args:
      network: {variant: paper, layers: 2, width: 50, heads: 1, head_dim: 50, dropout: 0.2}
      ops: recbench.kernels.PlainOps  # So small a model is bound by its launches, and Triton's take longer.
      negatives: 128
      negatives_from: catalog
      temperature: 0.05
      select_by: val/ndcg_at_10
      tables:
        item: {dim: 52, init_range: 0.035}
      optimizer: {name: adam, lr: 0.001, betas: [0.9, 0.98]}
      table_optimizer: {name: adam, lr: 0.001}
  data:
    class_path: recbench.data.InteractionLog
    init_args: {batch_size: 128, max_items: 200, holdout: leave_two_out, download: movielens-1m}

small:
  trainer: {max_epochs: 4, check_val_every_n_epoch: 2}

variants:
  published: {}
  wider:  # The best of six settings on the validation items.
    trainer.max_epochs: 40
    model.network: {width: 128, heads: 2, head_dim: 64, dropout: 0.4}
    model.tables.item.dim: 128
    model.negatives: 1024
    model.temperature: 0.07
    small: {trainer.max_epochs: 4}
  fast: {extends: published, needs: {gpu: true}, model: {compile: true, cuda_graph: true}, data.workers: 2}
  fused:
    extends: wider
    needs: {gpu: true}
    trainer.precision: bf16-mixed
    model.network.variant: nvidia
    model.ops: recbench.kernels.FusedOps
  fp8: {extends: fused, needs: {fp8: true}, model.fp8: true}
