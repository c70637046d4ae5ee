description: A tiny training, in a file that uses every key of an experiment.
repeats: 1
threshold: 0.1

base:
  env: {OMP_NUM_THREADS: 1}
  trainer: {accelerator: cpu, devices: 1, max_epochs: 1, enable_checkpointing: false}
  perf: {warmup_steps: 1}
  model:
    class_path: HSTURetrieval
    init_args:
      network: {layers: 1, width: 8, heads: 1, head_dim: 8}
      tables: {item: {dim: 8}}
      select_by: val/ndcg_at_10
  data:
    class_path: InteractionLog
    init_args: {path: interactions.csv, batch_size: 8, holdout: leave_two_out}

small:
  data.batch_size: 4

variants:
  cached:
    model.tables.item: {dynamic: true, rows: 256, placement: cached, cache_share: 0.5}
    small: {perf.profile_steps: 1}
  skipped:
    extends: cached
    sizes: [full]
    needs: {gpu: true, ranks: 2, ranks_multiple_of: 2}
  garbage:  # So that `explain` has a finding.
    extends: skipped
    trainer.callbacks: [{class_path: recbench.training.faults.CollectByHand}]

grid:
  data.seed: [1]
