description: MLPerf's DLRMv4 in its own shape, on synthetic data with smaller tables, from the plain model to FP8. Compare the rungs by samples a second.
repeats: 3
threshold: 0.01

base:
  trainer: {precision: bf16-mixed, max_epochs: 1, gradient_clip_val: 1.0, enable_checkpointing: false}
  perf: {warmup_steps: 10}
  model:
    class_path: recbench.training.DLRMv4
    init_args:
      network: {layers: 3, width: 512, heads: 4, head_dim: 128}
      # The plain model fits 80 GB only with a small chunk, and with its layers computed twice.
      attention: {class_path: recbench.kernels.ChunkedAttention, init_args: {chunk: 256}}
      ops: {class_path: recbench.kernels.PlainOps}
      recompute: layer
      distinct_inputs: false
      candidates_only: false
      tables:
        item: {dim: 512}
        artist: {dim: 512}
        album: {dim: 512}
        user: {dim: 512}
        cross: {dim: 512, dynamic: true, rows_per_rank: 100000}
      optimizer: {name: adam, lr: 0.001, betas: [0.95, 0.999]}
      table_optimizer: {name: rowwise_adagrad, lr: 0.001}
      schedule: {warmup_steps: 24000}
  data:
    class_path: recbench.data.SyntheticListening
    init_args:
      batch_size: 256
      batches: 40
      workers: 4
      # With 8 contextual tokens and the candidate, that is at most 4,096 tokens, and 2,672 on average.
      lengths: {min: 8, max: 4087, median: 2655, sigma: 0.8, tail: clamp}
      # An eighth of MLPerf's.
      items: {max: 1173827, exponent: 1.7, shift: 6000, tail: truncate}
      albums: 420961
      artists: 161674
      users: 125000

small:
  trainer: {accelerator: cpu, devices: 2, precision: 32-true}
  model:
    network: {width: 64, heads: 2, head_dim: 32, input_hidden: 32, head_hidden: 64}
    tables: {item.dim: 32, artist.dim: 32, album.dim: 32, user.dim: 32, cross: {dim: 32, rows_per_rank: 2000}}
    table_optimizer.lr: 0.03
    schedule.warmup_steps: 10
  data:
    batch_size: 32
    batches: 30
    workers: 1
    samples_per_user: 8
    lengths: {max: 119, median: 75}
    items: {max: 9999, shift: 50}
    albums: 3600
    artists: 1400
    users: 1000

variants:
  baseline: {}
  tuned-attention:
    extends: baseline
    model.attention: {class_path: recbench.kernels.TritonAttention, init_args: {}}
    small:
      model.attention.class_path: recbench.kernels.BucketedAttention
  fused-layer: {extends: tuned-attention, needs: {gpu: true}, model.ops.class_path: recbench.kernels.FusedOps}
  no-recompute: {extends: fused-layer, model.recompute: none}
  distinct-inputs: {extends: no-recompute, model.distinct_inputs: true}
  candidates-only: {extends: distinct-inputs, model.candidates_only: true}
  fp8: {extends: candidates-only, needs: {fp8: true}, model.fp8: true}
  balancer: {extends: fp8, needs: {ranks: 2}, model.balance: true}
  recompute: {extends: balancer, model.recompute: selective}
  tensor-parallel: {extends: recompute, needs: {ranks_multiple_of: 2}, trainer.strategy.tensor_parallel.size: 2}
