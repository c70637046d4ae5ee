description: NVIDIA's reference HSTU ranking model on Zipf lengths under two pipelines, and at a fixed length.
repeats: 3

base:
  trainer: {precision: bf16-mixed, max_epochs: 1, enable_checkpointing: false}
  perf: {warmup_steps: 10}
  model:
    class_path: recbench.training.HSTURanking
    init_args:
      network: {layers: 8, width: 1024, heads: 4, head_dim: 256}
      head: [512]
      # The reference has 50M rows in each dynamic table, over 16 GPUs.
      tables:
        item: {dim: 128, dynamic: true, rows_per_rank: 3125000}
        user: {dim: 128, dynamic: true, rows_per_rank: 3125000}
        # Every token looks up one of these few rows, so each rank has its own copy.
        action: {dim: 128, sharding: data_parallel}
        age: {dim: 128, sharding: data_parallel}
        region: {dim: 128, sharding: data_parallel}
      table_optimizer: {name: adam, lr: 0.001}
  data:
    class_path: recbench.data.SyntheticSequences
    init_args:
      batch_size: 32
      batches: 60
      lengths: {min: 1, max: 4096, exponent: 1.2, tail: clamp}
      items: &unbounded {max: 0x4000_0000_0000_0000, exponent: 1.05, tail: truncate}
      actions: {max: 99}
      context:
        user: *unbounded
        age: {max: 99}
        region: {max: 49}
      tasks: 8

small:
  trainer: {accelerator: cpu, devices: 2, precision: 32-true}
  model:
    network: {layers: 2, width: 64, heads: 2, head_dim: 32}
    head: [64]
    tables:
      item: {dim: 32, rows_per_rank: 50000}
      user: {dim: 32, rows_per_rank: 50000}
      action: {dim: 32}
      age: {dim: 32}
      region: {dim: 32}
    table_optimizer: {name: rowwise_adagrad, lr: 0.01}
  data: {batch_size: 16, lengths.max: 128}

variants:
  base: {}
  sparse-dist: {model.pipeline: sparse_dist}

  # 3 contextual tokens, then 2,048 items and their actions: 4,099 tokens, and 63.89 TFLOP a step.
  fixed-length:
    model.pipeline: prefetch
    data.lengths: {min: 2048, max: 2048}
    small:
      data.lengths: {min: 64, max: 64}
  fixed-length-recompute: {extends: fixed-length, model.recompute: selective}
  fixed-length-fp8: {extends: fixed-length, needs: {fp8: true}, model.fp8: true}
