# What `recbench COMMAND --config GIVEN --print_config` prints at release fc96edb, without Lightning's own keys of the
# trainer. What all configs share is listed in the first one only.

ranking:
  command: fit
  given:
    trainer:
      strategy: {class_path: ShardedStrategy}
      callbacks:
      - {class_path: PerfCallback}
      - {class_path: recbench.micro.idle.IdleShare}
      - {class_path: recbench.training.faults.CollectByHand}
      - {class_path: recbench.training.faults.CompiledWindow}
      - {class_path: recbench.training.faults.DriverWorkspace}
      - {class_path: recbench.training.faults.GradientNorms}
      - {class_path: recbench.training.faults.GrowingBuffer}
      - {class_path: recbench.training.faults.KeptOutputs}
      - {class_path: recbench.training.faults.SortedGradients}
      - {class_path: recbench.training.faults.TritonWindow}
    model:
      class_path: HSTURanking
      init_args:
        attention: TritonAttention
        ops: FusedOps
        tables:
          plain: {dim: 8}
          recency: {dim: 8, dynamic: true, rows: 8, eviction: Recency}
          frequency: {dim: 8, dynamic: true, rows: 8, eviction: Frequency}
          expiring:
            dim: 8
            dynamic: true
            rows: 8
            eviction:
              class_path: TimeToLive
              init_args: {ttl: 5}
    data:
      class_path: SyntheticSequences
      init_args:
        batch_size: 8
        lengths: {max: 9}
        items: {max: 9}
  printed:
    seed_everything: 0
    trainer:
      strategy:
        class_path: recbench.training.ShardedStrategy
        init_args:
          process_group_backend: null
          timeout: 0:30:00
          bucket_cap_mb: 25
          find_unused_parameters: false
          ranks_per_gpu: 1
          tensor_parallel: {size: 1, sequence: false}
          context_parallel: {size: 1, forward: null, backward: null, output_dtype: null, gradient_dtype: fp32}
      callbacks:
      - class_path: recbench.PerfCallback
        init_args: {experiment: recbench, run_name: null, warmup_steps: 5, tags: null, profile_steps: 0,
          profile_start: null}
      - class_path: recbench.micro.idle.IdleShare
        init_args: {start: 10}
      - class_path: recbench.training.faults.CollectByHand
        init_args: {every: 1}
      - class_path: recbench.training.faults.CompiledWindow
        init_args: {every: 10}
      - class_path: recbench.training.faults.DriverWorkspace
        init_args: {mib: 1024}
      - {class_path: recbench.training.faults.GradientNorms}
      - class_path: recbench.training.faults.GrowingBuffer
        init_args: {share: 0.2}
      - class_path: recbench.training.faults.KeptOutputs
        init_args: {mib: 4}
      - class_path: recbench.training.faults.SortedGradients
        init_args: {copies: 1}
      - class_path: recbench.training.faults.TritonWindow
        init_args: {every: 10}
      logger: false
      num_sanity_val_steps: 0
      enable_model_summary: false
    model:
      class_path: recbench.training.HSTURanking
      init_args:
        head: [512]
        network: {layers: 2, width: 128, heads: 2, head_dim: 64, dropout: 0.2, encoding: position, window: null,
          target_group: 1, attention_divisor: null, variant: nvidia, time_bias: null}
        attention:
          class_path: recbench.kernels.TritonAttention
          init_args: {portable: false}
        ops: {class_path: recbench.kernels.FusedOps}
        recompute: none
        tables:
          expiring:
            eviction:
              class_path: recbench.embeddings.TimeToLive
              init_args: {ttl: 5}
          frequency:
            eviction:
              class_path: recbench.embeddings.Frequency
              init_args: {half_life: 1000.0, ttl: null}
          plain: {dim: 8, rows: null, dynamic: false, init_range: 0.05, dtype: fp32, placement: device,
            cache_rows: null, cache_share: null, sharding: null, slices: null, eviction: null, admit_after: 1,
            waiting_rows: null, prefill: 0, rows_per_rank: null}
          recency:
            eviction: {class_path: recbench.embeddings.Recency}
        pipeline: base
        optimizer:
          name: adam
          lr: 0.001
          weight_decay: 0.0
          betas: [0.9, 0.999]
        table_optimizer: {name: rowwise_adagrad, lr: 0.01, eps: 1.0e-08}
        inplace_copy: false
        balance: false
        select_by: null
    data:
      class_path: recbench.data.SyntheticSequences
      init_args:
        lengths: {max: 9, min: 0, exponent: null, tail: null, shift: null, median: null, sigma: null,
          cumulative: null}
        items: {max: 9, min: 0, exponent: null, tail: null, shift: null, median: null, sigma: null, cumulative: null}
        actions: null
        context: null
        candidates: null
        tasks: 1
        batches: 100
        eval_batches: 0
        batch_size: 8
        seed: 0
        workers: 0
        persistent_workers: true
        pool: null
    perf: {experiment: recbench, run_name: null, warmup_steps: 5, tags: null, profile_steps: 0, profile_start: null}
    record: true
    ckpt_path: null
    weights_only: null

retrieval:
  command: validate
  given:
    ckpt_path: last
    model:
      class_path: HSTURetrieval
      init_args:
        attention: ChunkedAttention
        ops: PlainOps
        tables: {}
    data:
      class_path: InteractionLog
      init_args:
        batch_size: 8
        columns: {user: shopper}
  printed:
    model:
      class_path: recbench.training.HSTURetrieval
      init_args:
        negatives: 128
        temperature: 0.05
        negatives_from: batch
        network: {layers: 2, width: 128, heads: 2, head_dim: 64, dropout: 0.2, encoding: position, window: null,
          target_group: 1, attention_divisor: null, variant: nvidia, time_bias: null}
        attention:
          class_path: recbench.kernels.ChunkedAttention
          init_args: {chunk: 2048}
        ops: {class_path: recbench.kernels.PlainOps}
        recompute: none
        tables: {}
        pipeline: base
        optimizer:
          name: adam
          lr: 0.001
          weight_decay: 0.0
          betas: [0.9, 0.999]
        table_optimizer: {name: rowwise_adagrad, lr: 0.01, eps: 1.0e-08}
        inplace_copy: false
        balance: false
        select_by: null
    data:
      class_path: recbench.data.InteractionLog
      init_args:
        path: null
        max_items: 200
        holdout: leave_last_out
        columns: {user: shopper, item: null, time: null, time_format: null}
        download: null
        batch_size: 8
        seed: 0
        workers: 0
        persistent_workers: true
        pool: null
    ckpt_path: last

dlrm:
  command: test
  given:
    ckpt_path: last
    model:
      class_path: DLRM
      init_args:
        tables: {}
    data:
      class_path: ClickLog
      init_args:
        batch_size: 8
        columns: {label: bought}
  printed:
    model:
      class_path: recbench.training.DLRM
      init_args:
        network:
          bottom: [512, 256]
          top: [1024, 1024, 512, 256]
          interaction: dot
          cross_layers: 3
          cross_rank: 512
        tables: {}
        pipeline: base
        optimizer:
          name: adam
          lr: 0.001
          weight_decay: 0.0
          betas: [0.9, 0.999]
        table_optimizer: {name: rowwise_adagrad, lr: 0.01, eps: 1.0e-08}
        inplace_copy: false
        balance: false
        select_by: null
    data:
      class_path: recbench.data.ClickLog
      init_args:
        path: null
        columns: {label: bought, dense: null, categorical: null}
        val_share: 0.1
        test_share: 0.1
        max_ids: null
        log_dense: true
        shuffle: true
        batch_size: 8
        seed: 0
        workers: 0
        persistent_workers: true
        pool: null
    ckpt_path: last

attention:
  command: fit
  given:
    model:
      class_path: recbench.micro.attention.AttentionSweep
      init_args:
        attention: BucketedAttention
        grids:
          one:
            batch: [1]
    data: {class_path: recbench.micro.ranks.Steps}
  printed:
    model:
      class_path: recbench.micro.attention.AttentionSweep
      init_args:
        grids:
          one:
            batch: [1]
            length: [4096]
            heads: [4]
            head_dim: [256]
            zipf: null
        attention: {class_path: recbench.kernels.BucketedAttention}
        iterations: 3
        least_ms: 30.0
    data:
      class_path: recbench.micro.ranks.Steps
      init_args: {steps: 10}

layer:
  command: fit
  given:
    model:
      class_path: recbench.micro.layer.LayerSweep
      init_args:
        attention: ReferenceAttention
        grids: {}
    data:
      class_path: SyntheticClicks
      init_args:
        batch_size: 8
        features:
          plain:
            ids: {max: 9}
  printed:
    model:
      class_path: recbench.micro.layer.LayerSweep
      init_args:
        ops: null
        recompute: none
        dropout: 0.2
        grids: {}
        attention: {class_path: recbench.kernels.ReferenceAttention}
        iterations: 3
        least_ms: 30.0
    data:
      class_path: recbench.data.SyntheticClicks
      init_args:
        features:
          plain:
            ids: {max: 9, min: 0, exponent: null, tail: null, shift: null, median: null, sigma: null,
              cumulative: null}
            lengths: null
            count: 1
            weighted: false
            group: null
        dense: 13
        batches: 100
        eval_batches: 0
        batch_size: 8
        seed: 0
        workers: 0
        persistent_workers: true
        pool: null

embedding:
  command: fit
  given:
    model: {class_path: recbench.micro.embedding.EmbeddingBenchmark}
    data:
      class_path: recbench.micro.embedding.LookupPasses
      init_args:
        batch_size: 8
        features: {}
  printed:
    model:
      class_path: recbench.micro.embedding.EmbeddingBenchmark
      init_args:
        kernel: recbench
        placement: device
        cached_share_of_touched: null
        dim: 128
        dtype: fp32
        pooled: false
        rows_share_of_touched: null
        eviction: null
        optimizer: {name: adam, lr: 0.01, eps: 1.0e-08}
    data:
      class_path: recbench.micro.embedding.LookupPasses
      init_args:
        passes: 5
        features: {}
        dense: 13
        batches: 100
        eval_batches: 0
        batch_size: 8
        seed: 0
        workers: 0
        persistent_workers: true
        pool: null

collective:
  command: fit
  given:
    trainer:
      strategy: {class_path: RankStrategy}
    model: {class_path: recbench.micro.comms.CollectiveBenchmark}
  printed:
    trainer:
      strategy:
        class_path: recbench.parallel.launch.RankStrategy
        init_args: {process_group_backend: null, timeout: '0:30:00', ranks_per_gpu: 1}
    model:
      class_path: recbench.micro.comms.CollectiveBenchmark
      init_args:
        collective: all_to_all
        sizes: [4KiB, 1MiB, 64MiB]
        iterations: 20

overlap:
  command: fit
  given:
    model: {class_path: recbench.micro.comms.OverlapBenchmark}
  printed:
    model:
      class_path: recbench.micro.comms.OverlapBenchmark
      init_args: {mode: async, size: 64MiB, width: 4096, products: 32, iterations: 10}

ring:
  command: fit
  given:
    model: {class_path: recbench.micro.ring.RingBenchmark}
  printed:
    model:
      class_path: recbench.micro.ring.RingBenchmark
      init_args: {attention: hstu, tokens: 8192, sequences: 1, heads: 32, head_dim: 128, dtype: bf16,
        output_dtype: null, gradient_dtype: fp32, splits: null}
