description: HSTU attention over batch, length, heads and head dim, forward and backward, beside cuDNN's.
repeats: 1

base:
  trainer: {strategy: auto, devices: 1, max_epochs: 1, enable_checkpointing: false}
  perf: {warmup_steps: 1}
  model:
    class_path: recbench.micro.attention.AttentionSweep
    init_args:
      grids:
        lengths: {batch: [32], length: [1024, 2048, 4096, 8192, 16384], heads: [4], head_dim: [32, 64, 128, 256]}
        batches: {batch: [2, 8, 32], length: [4096], heads: [2, 4, 8], head_dim: [128]}
        jagged: {batch: [32], length: [8192], heads: [4], head_dim: [128, 256], zipf: 1.2}
  data:
    class_path: recbench.micro.ranks.Steps
    init_args: {steps: 5}

small:
  trainer: {accelerator: cpu}
  model:
    least_ms: 0
    grids:
      lengths: {batch: [4], length: [32, 64, 128], heads: [2], head_dim: [32, 64]}
      batches: {batch: [1, 4], length: [64], heads: [1, 2], head_dim: [32]}
      jagged: {batch: [8], length: [128], heads: [2], head_dim: [32, 64]}

variants:
  default: {}
