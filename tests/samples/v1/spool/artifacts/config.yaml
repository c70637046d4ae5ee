# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy:
    class_path: recbench.training.ShardedStrategy
    init_args:
      process_group_backend: null
      timeout: 0:30:00
      bucket_cap_mb: 25
      find_unused_parameters: false
      ranks_per_gpu: 1
      tensor_parallel:
        size: 1
        sequence: false
      context_parallel:
        size: 1
        forward: null
        backward: null
        output_dtype: null
        gradient_dtype: fp32
  devices: 2
  num_nodes: 1
  precision: null
  logger: false
  callbacks:
  - class_path: tiny.Fault
    init_args:
      step: 6
      rank: 0
      sleep: 999.0
  fast_dev_run: false
  max_epochs: 1
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: 4
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: null
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: recbench.training.DLRM
  init_args:
    network:
      bottom:
      - 64
      top:
      - 128
      - 64
      interaction: dot
      cross_layers: 3
      cross_rank: 512
    tables:
      plain:
        dim: 32
        rows: null
        dynamic: false
        init_range: 0.05
        dtype: fp32
        placement: device
        cache_rows: null
        cache_share: null
        sharding: null
        slices: null
        eviction: null
        admit_after: 1
        waiting_rows: null
        prefill: 0
        rows_per_rank: null
      weighted:
        dim: 32
        rows: null
        dynamic: false
        init_range: 0.05
        dtype: fp32
        placement: device
        cache_rows: null
        cache_share: null
        sharding: null
        slices: null
        eviction: null
        admit_after: 1
        waiting_rows: null
        prefill: 0
        rows_per_rank: null
    pipeline: base
    optimizer:
      name: adam
      lr: 0.001
      weight_decay: 0.0
      betas:
      - 0.9
      - 0.999
    table_optimizer:
      name: rowwise_adagrad
      lr: 0.01
      eps: 1.0e-08
    inplace_copy: false
    balance: false
    select_by: null
data:
  class_path: recbench.data.SyntheticClicks
  init_args:
    features:
      plain:
        ids:
          max: 49999
          min: 0
          exponent: 1.05
          tail: truncate
        lengths:
          max: 8
          min: 0
          exponent: null
          tail: null
        count: 6
        weighted: false
      weighted:
        ids:
          max: 49999
          min: 0
          exponent: 1.05
          tail: truncate
        lengths:
          max: 8
          min: 0
          exponent: null
          tail: null
        count: 2
        weighted: true
    dense: 13
    batches: 20
    eval_batches: 1
    batch_size: 8
    seed: 0
    workers: 0
    persistent_workers: true
    pool: null
perf:
  experiment: sample
  run_name: dlrm
  warmup_steps: 1
  tags: null
  profile_steps: 0
  profile_start: null
record: true
ckpt_path: null
weights_only: null
