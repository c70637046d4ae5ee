description: DLRM with DCNv2 on 26 multi-hot features, under the base and sparse-dist pipelines, and with the fast settings.
repeats: 3

base:
  trainer: {precision: bf16-mixed, max_epochs: 1, enable_checkpointing: false}
  perf: {warmup_steps: 20}
  model:
    class_path: recbench.training.DLRM
    init_args:
      network: {interaction: dcn, bottom: [512, 256], top: [1024, 1024, 512, 256], cross_layers: 3, cross_rank: 512}
      tables:
        large: {dim: 128}
        medium: {dim: 128}
        weighted: {dim: 128}
      # Slow enough that the model does not learn the pool by heart, and train on vanishing gradients.
      optimizer: {name: adam, lr: 0.0001}
      table_optimizer: {name: rowwise_adagrad, lr: 0.001}
  data:
    class_path: recbench.data.SyntheticClicks
    init_args:
      batch_size: 8192
      batches: 200
      # Drawing a batch's 1.7M ids takes several steps' time, so batches are made beforehand.
      pool: 50
      features:
        large:
          count: 6
          ids: {max: 9999999, exponent: 1.05, tail: truncate}
          lengths: {min: 1, max: 40}
        medium:
          count: 16
          ids: {max: 99999, exponent: 1.05, tail: truncate}
          lengths: {min: 1, max: 5}
        weighted:
          count: 4
          ids: {max: 999999, exponent: 1.05, tail: truncate}
          lengths: {min: 0, max: 20}
          weighted: true

small:
  trainer: {accelerator: cpu, devices: 2, precision: 32-true}
  model:
    network: {bottom: [64], top: [256, 128], cross_layers: 2, cross_rank: 32}
    tables: {large.dim: 16, medium.dim: 16, weighted.dim: 16}
  data:
    batch_size: 256
    batches: 100
    features: {large.ids.max: 99999, medium.ids.max: 9999, weighted.ids.max: 9999}

variants:
  base: {}
  sparse-dist: {model.pipeline: sparse_dist}
  fast:
    model: {compile: true, cuda_graph: true, table_kernels: recbench, lookup_dtype: bf16}
    small: {model.cuda_graph: false}
