description: A small DLRMv4 learns the rule behind its synthetic labels, in bf16 and in FP8. Compare them by val/ne.
repeats: 1

base:
  trainer: {precision: bf16-mixed, devices: 1, max_epochs: 1, gradient_clip_val: 1.0, enable_checkpointing: false}
  model:
    class_path: recbench.training.DLRMv4
    init_args:
      network: {width: 256, heads: 2, head_dim: 128, input_hidden: 64, head_hidden: 128}
      tables:
        item: {dim: 32}
        artist: {dim: 32}
        album: {dim: 32}
        user: {dim: 32}
        cross: {dim: 32, dynamic: true, rows: 200000}
      optimizer: {name: adam, lr: 0.003, betas: [0.95, 0.999]}
      table_optimizer: {name: rowwise_adagrad, lr: 0.02}
      schedule: {warmup_steps: 30, decay: linear}
  data:
    class_path: recbench.data.SyntheticListening
    init_args:
      batch_size: 512
      batches: 500
      eval_batches: 50
      workers: 1
      samples_per_user: 2
      lengths: {min: 8, max: 119, median: 75, sigma: 0.8, tail: clamp}
      items: {max: 1999, exponent: 1.2, shift: 100, tail: truncate}
      albums: 700
      artists: 280
      users: 1000

small:
  trainer: {accelerator: cpu, precision: 32-true}
  model:
    network: {width: 32, head_dim: 16, input_hidden: 32, head_hidden: 32}
    optimizer.lr: 0.005
  data: {batch_size: 128, batches: 200, eval_batches: 20, workers: 0, lengths: {max: 39, median: 25}}

variants:
  bf16: {}
  fp8: {extends: bf16, needs: {fp8: true}, model.fp8: true}
