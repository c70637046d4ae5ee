description: What only several ranks, the benchmarks of parts, and a failure record.

base:
  trainer: {accelerator: cpu, devices: 1, strategy: auto, max_epochs: 1, enable_checkpointing: false}
  perf: {warmup_steps: 1}
  data: {class_path: recbench.micro.ranks.Steps, init_args: {steps: 2}}

variants:
  balanced:
    trainer: {devices: 2, strategy: {class_path: ShardedStrategy}}
    model:
      class_path: HSTURanking
      init_args: {balance: true, head: [8], network: {layers: 1, width: 8, heads: 1, head_dim: 8}, tables: {item: {dim: 8}}}
    data:
      class_path: SyntheticSequences
      init_args: {batch_size: 8, batches: 4, eval_batches: 2, lengths: {min: 2, max: 8}, items: {max: 99}}

  failing:  # A batch has more ids than the table has rows.
    trainer.strategy: {class_path: ShardedStrategy}
    model: {class_path: DLRM, init_args: {network: {bottom: [8], top: [8]}, tables: {ids: {dim: 8, dynamic: true, rows: 4}}}}
    data: {class_path: SyntheticClicks, init_args: {batch_size: 64, batches: 2, features: {ids: {ids: {max: 999}}}}}

  layer:
    model:
      class_path: recbench.micro.layer.LayerSweep
      init_args: {least_ms: 0, iterations: 1, grids: {one: {batch: [1], length: [8], heads: [1], head_dim: [8]}}}

  embedding:
    model: {class_path: recbench.micro.embedding.EmbeddingBenchmark, init_args: {dim: 8}}
    data:
      class_path: recbench.micro.embedding.LookupPasses
      init_args: {batch_size: 16, batches: 2, passes: 2, features: {ids: {ids: {max: 99}}}}

  collective:
    trainer: &two_ranks {devices: 2, strategy: {class_path: recbench.parallel.launch.RankStrategy}}
    model: {class_path: recbench.micro.comms.CollectiveBenchmark, init_args: {sizes: [1KiB], iterations: 1}}

  overlap:
    trainer: *two_ranks
    model:
      class_path: recbench.micro.comms.OverlapBenchmark
      init_args: {size: 4KiB, width: 16, products: 1, iterations: 1}

  ring:
    trainer: *two_ranks
    model:
      class_path: recbench.micro.ring.RingBenchmark
      init_args: {tokens: 16, sequences: 1, heads: 1, head_dim: 8, dtype: fp32}
