description: HSTU on Zipf lengths, with and without the workload balancer.
repeats: 6

base:
  trainer: {precision: bf16-mixed, max_epochs: 1, enable_checkpointing: false}
  perf: {warmup_steps: 10}
  model:
    class_path: recbench.training.HSTURanking
    init_args:
      network: {layers: 8, width: 1024, heads: 4, head_dim: 256}
      head: [512]
      pipeline: sparse_dist
      tables:
        item: {dim: 128, dynamic: true, rows_per_rank: 3125000}
        user: {dim: 128, dynamic: true, rows_per_rank: 3125000}
        action: {dim: 128, sharding: data_parallel}
      table_optimizer: {name: adam, lr: 0.001}
  data:
    class_path: recbench.data.SyntheticSequences
    init_args:
      batch_size: 32
      batches: 60
      lengths: {min: 1, max: 4096, exponent: 1.2, tail: clamp}
      items: &unbounded {max: 0x4000_0000_0000_0000, exponent: 1.05, tail: truncate}
      actions: {max: 99}
      context: {user: *unbounded}
      tasks: 8

small:
  trainer: {accelerator: cpu, devices: 2, precision: 32-true}
  perf: {warmup_steps: 5}
  model:
    network: {layers: 2, width: 128, heads: 2, head_dim: 64}
    head: [64]
    tables: {item: {dim: 32, rows_per_rank: 50000}, user: {dim: 32, rows_per_rank: 50000}, action.dim: 32}
    table_optimizer: {name: rowwise_adagrad, lr: 0.01}
  data: {batch_size: 8, batches: 45, lengths.max: 512}

variants:
  unbalanced: {}
  balanced: {model.balance: true}
