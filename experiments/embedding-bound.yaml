description: A small dense model over large dynamic tables in host memory. At how many lookups do they bound the step?
repeats: 1

base:
  trainer: {precision: bf16-mixed, devices: 1, max_epochs: 1, enable_checkpointing: false}
  # Past the pool's first round, which inserts its ids.
  perf: {warmup_steps: 10}
  model:
    class_path: recbench.training.DLRM
    init_args:
      network: {interaction: concat, bottom: [128], top: [4096, 2048, 2048, 1024]}
      pipeline: prefetch
      tables:
        ids: {dim: 128, dynamic: true, rows: 4000000, placement: host}
      optimizer: {name: adam, lr: 0.00001}
      table_optimizer: {name: rowwise_adagrad, lr: 0.001}
  data:
    class_path: recbench.data.SyntheticClicks
    init_args:
      batch_size: 32768
      batches: 42
      pool: 8
      features:
        ids: {count: 4, ids: {max: 3999999, exponent: 1.05, tail: truncate}}

small:
  trainer: {accelerator: cpu, precision: 32-true}
  model:
    network: {bottom: [32], top: [256, 128]}
    tables.ids: {dim: 32, rows: 100000}
  data: {batch_size: 512, features.ids.ids.max: 99999}

# Bags are summed, so the dense work is the same for any number of ids in them.
variants:
  bags-of-1: {data.features.ids.lengths: {min: 1, max: 1}}
  bags-of-2: {data.features.ids.lengths: {min: 2, max: 2}}
  bags-of-4: {data.features.ids.lengths: {min: 4, max: 4}}
  bags-of-8: {data.features.ids.lengths: {min: 8, max: 8}}
  bags-of-16: {data.features.ids.lengths: {min: 16, max: 16}}
  bags-of-32: {data.features.ids.lengths: {min: 32, max: 32}}
  bags-of-64: {data.features.ids.lengths: {min: 64, max: 64}}
