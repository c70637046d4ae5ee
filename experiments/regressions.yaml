description: A healthy DLRM beside variants that each make one mistake, for `compare` and `explain` to find.
repeats: 6

base:
  trainer: {devices: 1, precision: bf16-mixed, max_epochs: 1, enable_checkpointing: false}
  perf: {warmup_steps: 10, profile_steps: 5}
  model:
    class_path: recbench.training.DLRM
    # Under `base`, TorchRec itself syncs once a step, which `explain` finds.
    pipeline: sparse_dist
    network: {interaction: dcn, bottom: [512, 256], top: [4096, 4096, 4096, 4096, 1024], cross_rank: 1024}
    tables:
      items: {dim: 128}
    optimizer: {name: adam, lr: 0.0001}
  data:
    class_path: recbench.data.SyntheticClicks
    batch_size: 16384
    batches: 80
    pool: 80
    features:
      items:
        count: 16
        ids: {max: 999999, exponent: 1.05, tail: truncate}
        lengths: {min: 1, max: 6}

small:
  trainer: {accelerator: cpu, precision: 32-true}
  model:
    network: {bottom: [64], top: [256, 128], cross_layers: 2, cross_rank: 32}
    tables: {items.dim: 16}
  data:
    batch_size: 512
    features.items: {ids.max: 9999, lengths.max: 40}

variants:
  healthy: {}

  # The batches are the same, but each is made when the step asks for it.
  starved-loader: {data.pool: null}

  driver-malloc:
    sizes: [full]
    trainer.callbacks: [{class_path: recbench.training.faults.DriverWorkspace}]
  fragmented:
    sizes: [full]
    trainer.callbacks: [{class_path: recbench.training.faults.GrowingBuffer}]
  host-sync:
    sizes: [full]
    trainer.callbacks: [{class_path: recbench.training.faults.GradientNorms}]

  recompile:
    trainer.callbacks: [{class_path: recbench.training.faults.CompiledWindow, init_args: {every: 5}}]
  triton-recompile:
    sizes: [full]
    env: {TRITON_ALWAYS_COMPILE: "1"}  # Or every repeat but the first would find the kernels on disk.
    trainer.callbacks: [{class_path: recbench.training.faults.TritonWindow}]

  extra-kernel:
    trainer.callbacks: [{class_path: recbench.training.faults.SortedGradients}]
  garbage:
    trainer.callbacks: [{class_path: recbench.training.faults.CollectByHand, init_args: {every: 20}}]
  leak:
    trainer.callbacks: [{class_path: recbench.training.faults.KeptOutputs, init_args: {mib: 64}}]
    small:
      trainer.callbacks: [{class_path: recbench.training.faults.KeptOutputs, init_args: {mib: 2}}]
