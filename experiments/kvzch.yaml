description: The KV-ZCH pipeline study. What does a dynamic table in host memory cost, and how much does prefetch hide?
repeats: 3

base:
  trainer: {precision: bf16-mixed, devices: 1, max_epochs: 1, enable_checkpointing: false}
  # Long enough to fill the cache, so that every timed miss also writes a row back.
  perf: {warmup_steps: 20}
  model:
    class_path: recbench.training.DLRM
    init_args:
      network:
        interaction: concat
        bottom: [256]
        top: [4096, 4096, 4096, 4096, 4096, 4096, 4096, 4096, 4096, 4096]
      tables:
        plain: {dim: 256}
        weighted: {dim: 256}
        wide: {dim: 2048, sharding: column_wise}
        large: {dim: 512, dtype: fp16}
      optimizer: {name: adam, lr: 0.00001}
      table_optimizer: {name: rowwise_adagrad, lr: 0.001}
  data:
    class_path: recbench.data.SyntheticClicks
    init_args:
      batch_size: 4096
      batches: 84
      # Together they touch far more rows than the cache holds, so replaying them gives it no extra hits.
      pool: 16
      dense: 1000
      features:
        plain: {count: 50, ids: {max: 99999}, lengths: {min: 60, max: 60}}
        weighted: {count: 50, ids: {max: 99999}, lengths: {min: 60, max: 60}, weighted: true}
        wide: {ids: {max: 999999}, lengths: {min: 60, max: 60}}
        large: {ids: {max: 15999999, exponent: 0.8, tail: truncate}, lengths: {min: 60, max: 60}}

small:
  trainer: {accelerator: cpu, devices: 2, precision: 32-true}
  perf: {warmup_steps: 10}
  model:
    network: {bottom: [32], top: [128, 128]}
    tables: {plain.dim: 16, weighted.dim: 16, wide.dim: 64, large.dim: 32}
  data:
    batch_size: 64
    batches: 42
    dense: 100
    features:
      plain: {count: 4, ids.max: 9999}
      weighted: {count: 4, ids.max: 9999}
      wide.ids.max: 9999
      large.ids.max: 249999

variants:
  regular-base: {}
  regular-sdd: {extends: regular-base, model.pipeline: sparse_dist}
  kvzch-base:
    extends: regular-base
    model.tables.large: {dynamic: true, rows: 16000000, prefill: 16000000, placement: cached, cache_share: 0.1}
    small:
      model.tables.large: {rows: 250000, prefill: 250000}
  base-inplace: {extends: kvzch-base, model.inplace_copy: true}
  kvzch-sdd: {extends: kvzch-base, model.pipeline: sparse_dist}
  kvzch-prefetch: {extends: kvzch-sdd, model.pipeline: prefetch}
