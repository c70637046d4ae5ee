description: One HSTU layer over shapes, beside the same with cuDNN's attention. What do fusion and recompute buy?
repeats: 1

base:
  trainer: {strategy: auto, devices: 1, max_epochs: 1, enable_checkpointing: false}
  perf: {warmup_steps: 1}
  model:
    class_path: recbench.micro.layer.LayerSweep
    init_args:
      ops: {class_path: recbench.kernels.PlainOps}
      grids:
        lengths: {batch: [32], length: [1024, 2048, 4096, 8192], heads: [4], head_dim: [128, 256]}
        long: {batch: [4], length: [16384], heads: [8], head_dim: [32, 64]}
        jagged: {batch: [32], length: [8192], heads: [4], head_dim: [256], zipf: 1.2}
  data:
    class_path: recbench.micro.ranks.Steps
    init_args: {steps: 3}

small:
  trainer: {accelerator: cpu}
  model:
    least_ms: 0
    grids:
      lengths: {batch: [4], length: [32, 64], heads: [2], head_dim: [32, 64]}
      long: {batch: [1], length: [256], heads: [1], head_dim: [32, 64]}
      jagged: {batch: [8], length: [128], heads: [2], head_dim: [32]}

variants:
  plain: {}
  fused: {extends: plain, needs: {gpu: true}, model.ops.class_path: recbench.kernels.FusedOps}
  selective-recompute: {extends: fused, model.recompute: selective}
  layer-recompute: {extends: fused, model.recompute: layer}
