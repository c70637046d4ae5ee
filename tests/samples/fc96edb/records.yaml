# The names that release fc96edb records and prints. Each is listed once, where it first appears. Every column also has
# its metrics step/COLUMN and COLUMN.mean, .p50, .p90 and .max. JSON keys are listed under their object's path.

# The files in experiments/, by run.
studies:
  training:
    runs:
      cached+seed=1:
        metrics: [cache_hit_rate.max, cache_hit_rate.mean, cache_hit_rate.p50, cache_hit_rate.p90, plan/host_gib,
          plan/host_imbalance, plan/ms, plan/ms_imbalance, samples_per_s, step/cache_hit_rate, step/table/item/hit_rate,
          step/table/item/occupancy, table/item/hit_rate.max, table/item/hit_rate.mean, table/item/hit_rate.p50,
          table/item/hit_rate.p90, table/item/occupancy.max, table/item/occupancy.mean, table/item/occupancy.p50,
          table/item/occupancy.p90, test/hr_at_10, test/ndcg_at_10, tflops, tokens_per_s, train/loss,
          val/best_ndcg_at_10, val/best_step, val/hr_at_10, val/ndcg_at_10]
        tags: [env.OMP_NUM_THREADS, env.python, hardware.cpu, hardware.cpu_cores, hardware.device, hardware.memory_gib,
          hardware.platform, hardware.torch_threads, recbench.invocation, recbench.position, recbench.repeat,
          recbench.size, recbench.spool, recbench.threshold, versions.lightning,
          versions.numpy, versions.python, versions.recbench, versions.torch, versions.torchrec, versions.triton]
        artifacts: [config.yaml, environment.json, kernels.json, profile/rank0.trace.json.gz, protocol.json,
          rank0.log, report.html, sharding_plan.json, skipped.json, split.json, steps.parquet, study.json,
          workload.json]
        columns: [backward_ms, compile_ms, compiles, cpu_ms, data_ms, end_time, flops, forward_ms, gc_ms,
          loss, optimizer_ms, rank, rss_gib, samples, step, step_ms, table/item/bytes_looked_up, table/item/bytes_moved,
          table/item/cache_hits, table/item/cache_misses, table/item/capacity, table/item/evictions, table/item/inserts,
          table/item/rows_held, table/item/rows_touched, tokens, traced, wall_ms, warmup]
        metadata: [recbench.format_version]
        protocol.json:
          .: [metrics, ranking, selection, ties]
        workload.json:
          .: [batches_described, features]
          .features: [item]
          .features.item: [length_max, length_mean, length_p50, length_p90, length_p99, top_1_percent_share,
            unique_share]
        sharding_plan.json:
          .: [imbalance, ranks, tables]
          .tables[]: [collection, hbm_gib, host_gib, kernel, ms, name, ranks, sharding, shards]
          .tables[].shards[]: [hbm_gib, host_gib, ms, offset, rank, shape]
          .ranks[]: [hbm_gib, host_gib, measured_rss_gib, ms, rank]
          .imbalance: [host_gib, ms]
        study.json:
          .: [repeats, settings, variants]
        kernels.json:
          .: [attention, inplace_copy, ops, pipeline, recompute, stores, table_optimizer]
        split.json:
          .: [file, holdout, items, layout, max_items, order, rows, test, train, users, users_left_out,
            val]
          .train: [input]
          .val: [input, target]
          .test: [input, target]
        environment.json:
          .: [float32_matmul_precision, git, hardware, variables, versions]
        skipped.json:
          .: [variants]
          .variants[]: [extends, name, position, reason]
      garbage+seed=1:
        tags: [recbench.extends]
    commands:
      compare training --json:
        .: [best_splits, comparisons, ladder, skipped, sparse_ratio, sweeps, variants]
        .comparisons[]: [baseline, baseline_value, candidate, candidate_value, checks, confidence, difference,
          differences, interval, metric, paired, ratio, regressed, repeats_needed, threshold, verdict,
          warnings]
        .comparisons[].checks[]: [baseline_value, candidate_value, difference, interval, metric, ratio,
          repeats_needed, verdict]
        .comparisons[].differences[]: [baseline, candidate, key, kind]
        .variants[]: [name, out_of_memory, runs, value, warnings]
        .variants[].runs[]: [id, ranked, status, value]
        .skipped[]: [name, reason]
        .ladder[]: [baseline, baseline_value, candidate_value, difference, interval, metric, name, ratio,
          reason, repeats_needed, rss_gib, state, step_ms, tflops, verdict]
      compare training --csv: [baseline, candidate, metric, baseline_runs, candidate_runs, baseline_value,
        candidate_value, ratio, difference, low, high, verdict, repeats_needed, warnings]
      explain training/garbage+seed=1 --json:
        .findings[]: [advice, cause, evidence, ms_per_step, rank, steps, where]
      explain training/garbage+seed=1 --against training/cached+seed=1 --json:
        .: [against, difference_ms, findings, gpu_busy_ms, minor, phases, run, savings, step_ms, unchecked,
          unexplained_ms, verdict, warnings]
        .unchecked[]: [cause, reason]
        .phases: [backward, data, forward, optimizer, other]
  parts:
    exit status: 1
    runs:
      balanced:
        metrics: [val/auc, val/loss, val/ne]
        artifacts: [rank1.log]
        columns: [balance_cpu_ms, balance_wait_ms, comm_wait_ms, imbalance_after, imbalance_before]
        kernels.json:
          .: [balancer]
      collective:
        artifacts: [benchmark.json]
        columns: [1KiB/algbw_gb_per_s, 1KiB/busbw_gb_per_s, 1KiB/bytes, 1KiB/latency_ms]
        benchmark.json:
          .: [workload]
          .workload: [collective, iterations, sizes]
      embedding:
        columns: [lookup_backward_ms, lookup_forward_ms, lookup_ms]
      failing:
        tags: [recbench.failed_rank, recbench.failure]
        artifacts: [failure.txt]
      layer:
        columns: [b1-t8-h1-d8/activation_gib, b1-t8-h1-d8/backward_ms, b1-t8-h1-d8/both_ms, b1-t8-h1-d8/forward_ms,
          b1-t8-h1-d8/yardstick_backward_ms, b1-t8-h1-d8/yardstick_both_ms, b1-t8-h1-d8/yardstick_forward_ms]
        benchmark.json:
          .: [sweep]
          .workload: [operation, shapes]
          .sweep: [grids, shapes, yardstick]
          .sweep.grids: [one]
          .sweep.shapes: [b1-t8-h1-d8]
          .sweep.shapes.b1-t8-h1-d8: [batch, flops, head_dim, heads, length, zipf]
      overlap:
        columns: [comm_alone_ms, compute_alone_ms, hidden_share, together_ms]
        benchmark.json:
          .workload: [overlap]
      ring:
        columns: [1x2/backward_ms, 1x2/bwd_bytes, 1x2/bwd_comp_ms, 1x2/bwd_dkv_bytes, 1x2/bwd_dkv_comm_ms,
          1x2/bwd_kv_bytes, 1x2/bwd_kv_comm_ms, 1x2/forward_ms, 1x2/fwd_bytes, 1x2/fwd_comp_ms, 1x2/fwd_kv_bytes,
          1x2/fwd_kv_comm_ms, 2x1/backward_ms, 2x1/bwd_bytes, 2x1/bwd_comp_ms, 2x1/bwd_dq_bytes, 2x1/bwd_dq_comm_ms,
          2x1/bwd_dqol_bytes, 2x1/bwd_dqol_comm_ms, 2x1/forward_ms, 2x1/fwd_bytes, 2x1/fwd_comp_ms, 2x1/fwd_out_bytes,
          2x1/fwd_out_comm_ms, 2x1/fwd_q_bytes, 2x1/fwd_q_comm_ms]
        benchmark.json:
          .workload: [attention, sequences, shape, splits]
    commands:
      compare parts --json:
        .best_splits: [ring]
        .best_splits.ring: [backward, forward]
        .sweeps: [layer]
        .sweeps.layer: [grids, points, yardstick]
        .sweeps.layer.points: [b1-t8-h1-d8]
        .sweeps.layer.points.b1-t8-h1-d8: [activation_gib, ms, name, problem, shape, tflops, time_over_yardstick,
          yardstick_ms, yardstick_problem]
        .sweeps.layer.points.b1-t8-h1-d8.shape: [batch, head_dim, heads, length, zipf]
        .sweeps.layer.points.b1-t8-h1-d8.ms: [backward, both, forward]
        .sweeps.layer.points.b1-t8-h1-d8.tflops: [backward, both, forward]
        .sweeps.layer.points.b1-t8-h1-d8.yardstick_ms: [backward, both, forward]
        .sweeps.layer.points.b1-t8-h1-d8.time_over_yardstick: [backward, both, forward]
        .sweeps.layer.grids: [one]
  gpu:
    runs:
      base:
        columns: [device_mallocs, gpu_alloc_gib, gpu_busy_ms, gpu_ms, gpu_reserved_gib, gpu_used_gib,
          malloc_retries]
        metrics: [plan/hbm_gib, plan/hbm_imbalance]
        artifacts: [profile/rank0.memory.pickle]
        sharding_plan.json:
          .ranks[]: [measured_gpu_alloc_gib]
    on an H100:  # A GPU whose peak is known.
      base: {metrics: [mfu]}

commands:
  describe interactions.csv --json:
    .: [item_skew, items, kind, layout, lengths, rows, users]
    .lengths: [fit, max, mean, min, p10, p50, p90, p99]
    .lengths.fit: [distribution, family, ks_distance, max, mean, min, p10, p50, p90, p99]
    .lengths.fit.distribution: [exponent, max, min, tail]
    .item_skew: [distinct, fit, top_0.1_percent_share, top_10_percent_share, top_1_percent_share, top_50_percent_share]
    .item_skew.fit: [distinct, distribution, family, top_0.1_percent_share, top_10_percent_share, top_1_percent_share,
      top_50_percent_share]
    .item_skew.fit.distribution: [max, min]
  describe clicks.csv --json:
    .: [categorical, click_rate, clicks, dense, items, kind, layout, rows, users]
    .dense: [I1]
    .dense.I1: [missing_share]
    .categorical: [C1]
    .categorical.C1: [distinct, fit, top_0.1_percent_share, top_10_percent_share, top_1_percent_share,
      top_50_percent_share]
    .categorical.C1.fit: [distinct, distribution, family, top_0.1_percent_share, top_10_percent_share,
      top_1_percent_share, top_50_percent_share]
    .categorical.C1.fit.distribution: [max, min]
  plan parallel --gpus 2 --variant tensor --size small --json:
    .: [batch_size, cluster, estimates, experiment, fits, imbalance, largest_batch, loads_from, mesh,
      problem, ranks, sent_mib, tables, variant]
    .cluster: [gpu_gib, gpus, gpus_per_node, host_gib]
    .mesh: [context, data, tensor]
    .ranks[]: [activations_gib, dense_gib, hbm_gib, host_gib, lookups_gib, optimizer_gib, rank, tables_gib]
    .tables[]: [collection, hbm_gib, host_gib, kernel, ms, name, ranks, sharding, shards]
    .tables[].shards[]: [hbm_gib, host_gib, ms, offset, rank, shape]
    .sent_mib: [gradients, ids, layers, rows]
    .imbalance: [balanced, expected, unbalanced]
