description: What each optimisation buys, one rung at a time, on NVIDIA's reference HSTU model and Zipf lengths.
repeats: 3
threshold: 0.01

base:
  trainer: {precision: bf16-mixed, max_epochs: 1, enable_checkpointing: false}
  perf: {warmup_steps: 10}
  model:
    class_path: recbench.training.HSTURanking
    init_args:
      network: {layers: 8, width: 1024, heads: 4, head_dim: 256}
      head: [512]
      attention: {class_path: recbench.kernels.ChunkedAttention}
      ops: {class_path: recbench.kernels.PlainOps}
      distinct_inputs: false
      # The reference has 50M rows in each dynamic table, over 16 GPUs, and starts with them 95% full.
      # On fewer GPUs, the same `prefill` fills them.
      tables:
        item: {dim: 128, dynamic: true, rows_per_rank: 3125000, prefill: 47500000, placement: host}
        user: {dim: 128, dynamic: true, rows_per_rank: 3125000, prefill: 47500000, placement: host}
        action: {dim: 128, placement: host}
        age: {dim: 128, placement: host}
        region: {dim: 128, placement: host}
      table_optimizer: {name: adam, lr: 0.001}
  data:
    class_path: recbench.data.SyntheticSequences
    init_args:
      batch_size: 32
      batches: 50
      workers: 2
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
      item: {dim: 32, rows_per_rank: 50000, prefill: 95000}
      user: {dim: 32, rows_per_rank: 50000, prefill: 95000}
      action: {dim: 32}
      age: {dim: 32}
      region: {dim: 32}
    table_optimizer: {name: rowwise_adagrad, lr: 0.01}
  data: {batch_size: 16, batches: 30, workers: 1, lengths.max: 128}

variants:
  baseline: {}
  tuned-attention:
    extends: baseline
    model.attention.class_path: recbench.kernels.TritonAttention
    small:
      model.attention.class_path: recbench.kernels.BucketedAttention
  fused-layer: {extends: tuned-attention, needs: {gpu: true}, model.ops.class_path: recbench.kernels.FusedOps}
  embedding-cache:
    extends: fused-layer
    model.tables:
      item: &cached {placement: cached, cache_share: 0.1}
      user: *cached
      # A batch uses most of these tables' rows, so every rank keeps them on its device whole.
      action: &whole {placement: device, sharding: data_parallel}
      age: *whole
      region: *whole
  prefetch: {extends: embedding-cache, model.pipeline: prefetch}
  distinct-inputs: {extends: prefetch, model.distinct_inputs: true}
  fp8: {extends: distinct-inputs, needs: {fp8: true}, model.fp8: true}
  balancer: {extends: fp8, needs: {ranks: 2}, model.balance: true}
  recompute: {extends: balancer, model.recompute: selective}
  tensor-parallel: {extends: recompute, needs: {ranks_multiple_of: 2}, trainer.strategy.tensor_parallel.size: 2}
