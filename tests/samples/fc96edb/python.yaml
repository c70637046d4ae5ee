# The Python interface of release fc96edb.

# Those that have no signature.
names: [recbench.data.Split, recbench.training.cli]

# `others` are the keyword-only and the variadic parameters.
signatures:
  recbench.PerfCallback:
    positional: [experiment='recbench', run_name=None, warmup_steps=5, tags=None, profile_steps=0, profile_start=None]
  recbench.report:
    others: ["**values"]
  recbench.data.Batch:
    others: [ids, weighted_ids=None]
  recbench.data.ClickBatch:
    others: [ids, weighted_ids=None, dense, labels]
  recbench.data.ClickLog:
    positional: [path=None, columns=None, val_share=0.1, test_share=0.1, max_ids=None, log_dense=True, shuffle=True]
    others: ["**kwargs"]
  recbench.data.ClickSchema:
    positional: [features, dense]
  recbench.data.Distribution:
    positional: [max, min=0, exponent=None, tail=None, shift=None, median=None, sigma=None, cumulative=None]
  recbench.data.Feature:
    positional: [name, id_count, group=None, weighted=False]
  recbench.data.FeatureGroup:
    positional: [ids, lengths=None, count=1, weighted=False, group=None]
  recbench.data.Holdout:
    positional: [items, seen]
  recbench.data.InteractionLog:
    positional: [path=None, max_items=200, holdout='leave_last_out', columns=None, download=None]
    others: ["**kwargs"]
  recbench.data.RecData:
    positional: [batch_size, seed=0, workers=0, persistent_workers=True, pool=None]
  recbench.data.RecData.describe:
    positional: [self]
  recbench.data.RecData.batch_count:
    positional: [self, split]
  recbench.data.RecData.batch:
    positional: [self, split, epoch, index]
  recbench.data.Schema:
    positional: [features]
  recbench.data.SequenceBatch:
    others: [ids, weighted_ids=None, item_counts, candidate_counts, host_item_counts, host_candidate_counts,
      labels=None, timestamps=None, holdout=None]
  recbench.data.SequenceBatch.of:
    positional: [ids, item_counts, candidate_counts=None]
    others: ["**rest"]
  recbench.data.SequenceSchema:
    positional: [features, max_items, candidates=False, tasks=0, timestamps=False]
  recbench.data.SyntheticClicks:
    positional: [features, dense=13]
    others: ["**kwargs"]
  recbench.data.SyntheticSequences:
    positional: [lengths, items, actions=None, context=None, candidates=None, tasks=1]
    others: ["**kwargs"]
  recbench.data.keyed_ids:
    positional: [features, weights=None]
  recbench.models.Model:
    others: ["*args", "**kwargs"]
  recbench.models.Model.forward:
    positional: [self, batch, embeddings]
  recbench.models.Model.work:
    positional: [self, batch]
  recbench.models.Model.sample_work:
    positional: [self, batch]
  recbench.models.Output:
    positional: [loss_sum, loss_terms, logits=None, labels=None]
  recbench.models.SampleWork:
    positional: [flops, tokens]
  recbench.models.Work:
    positional: [samples, flops, tokens=None]
  recbench.training.DLRM:
    positional: ["network=DLRMConfig(bottom=[512, 256], top=[1024, 1024, 512, 256])"]
    others: ["**kwargs"]
  recbench.training.DenseOptimizer:
    positional: [name='adam', lr=0.001, weight_decay=0.0, "betas=(0.9, 0.999)"]
  recbench.training.HSTURanking:
    positional: ["head=(512,)"]
    others: ["**kwargs"]
  recbench.training.HSTURetrieval:
    positional: [negatives=128, temperature=0.05, negatives_from='batch']
    others: ["**kwargs"]
  recbench.training.RecModule:
    positional: [tables, pipeline='base', optimizer=DenseOptimizer(), table_optimizer=TableOptimizer(),
      inplace_copy=False, balance=False, select_by=None]
  recbench.training.RecModule.build_model:
    positional: [self, schema, dims, device]
  recbench.training.RecModule.predictions:
    positional: [self, batch]
  recbench.training.RecModule.quality:
    positional: [self]
    others: ["**predictions"]
  recbench.training.RecModule.protocol:
    positional: [self]
  recbench.training.ShardedStrategy:
    positional: [process_group_backend=None, timeout=datetime.timedelta(seconds=1800), bucket_cap_mb=25,
      find_unused_parameters=False, ranks_per_gpu=1, tensor_parallel=TensorParallel(),
      context_parallel=ContextParallel()]
  recbench.kernels.Attention: {}
  recbench.kernels.Attention.__call__:
    positional: [self, q, k, v, mask, scale]
  recbench.kernels.Attention.check:
    positional: [self, device, head_dim]
  recbench.kernels.Attention.describe:
    positional: [self, device, dtype]
  recbench.kernels.Attention.blocks:
    positional: [self]
  recbench.kernels.BucketedAttention: {}
  recbench.kernels.ChunkedAttention:
    positional: [chunk=2048]
  recbench.kernels.FusedOps: {}
  recbench.kernels.JaggedMask:
    positional: [offsets, targets, lengths, context=0, window=None, target_group=1, host_targets=None, seconds=None]
  recbench.kernels.JaggedMask.dense:
    positional: [self, sequences, size]
  recbench.kernels.LayerOps: {}
  recbench.kernels.LayerOps.project:
    positional: [self, x, weights, settings]
  recbench.kernels.LayerOps.output:
    positional: [self, attended, projection, weights, settings]
  recbench.kernels.LayerOps.check:
    positional: [self, device, width, inner, dtype]
  recbench.kernels.PlainOps: {}
  recbench.kernels.ReferenceAttention: {}
  recbench.kernels.TritonAttention:
    positional: [portable=False]
  recbench.kernels.default_attention:
    positional: [device]
  recbench.kernels.default_ops:
    positional: [device]
  recbench.embeddings.Eviction: {}
  recbench.embeddings.Eviction.score:
    positional: [self, previous, sightings, step]
  recbench.embeddings.Eviction.describe:
    positional: [self]
  recbench.embeddings.Frequency:
    positional: [half_life=1000.0, ttl=None]
  recbench.embeddings.Recency: {}
  recbench.embeddings.Table:
    positional: [dim, rows=None, dynamic=False, init_range=0.05, dtype='fp32', placement='device', cache_rows=None,
      cache_share=None, sharding=None, slices=None, eviction=None, admit_after=1, waiting_rows=None, prefill=0,
      rows_per_rank=None]
  recbench.embeddings.TableOptimizer:
    positional: [name='rowwise_adagrad', lr=0.01, eps=1e-08]
  recbench.embeddings.Tables:
    positional: [specs, pooled, optimizer, seed, device, ranks]
  recbench.embeddings.Tables.forward:
    positional: [self, batch]
  recbench.embeddings.TimeToLive:
    positional: [ttl]
  recbench.kernels.blocks.BlockKernel: {}
  recbench.kernels.blocks.BlockKernel.new_totals:
    positional: [self, q]
  recbench.kernels.blocks.BlockKernel.merge:
    positional: [self, totals, others]
  recbench.kernels.blocks.BlockKernel.forward:
    positional: [self, block, q, k, v, totals]
  recbench.kernels.blocks.BlockKernel.backward:
    positional: [self, block, queries, k, v, totals]
  recbench.models.hstu.HSTUConfig:
    positional: [layers=2, width=128, heads=2, head_dim=64, dropout=0.2, encoding='position', window=None,
      target_group=1, attention_divisor=None, variant='nvidia', time_bias=None]
  recbench.models.dlrm.DLRMConfig:
    positional: [bottom=<factory>, top=<factory>, interaction='dot', cross_layers=3, cross_rank=512]
  recbench.parallel.config.TensorParallel:
    positional: [size=1, sequence=False]
  recbench.parallel.config.ContextParallel:
    positional: [size=1, forward=None, backward=None, output_dtype=None, gradient_dtype='fp32']
  recbench.parallel.launch.RankStrategy:
    positional: [process_group_backend=None, timeout=datetime.timedelta(seconds=1800), ranks_per_gpu=1]
  recbench.micro.attention.AttentionSweep:
    positional: [grids, attention=None, iterations=3, least_ms=30]
  recbench.micro.layer.LayerSweep:
    positional: [ops=None, recompute='none', dropout=0.2]
    others: ["**kwargs"]
  recbench.micro.comms.CollectiveBenchmark:
    positional: [collective='all_to_all', "sizes=('4KiB', '1MiB', '64MiB')", iterations=20]
  recbench.micro.comms.OverlapBenchmark:
    positional: [mode='async', size='64MiB', width=4096, products=32, iterations=10]
  recbench.micro.embedding.EmbeddingBenchmark:
    positional: [kernel='recbench', placement='device', cached_share_of_touched=None, dim=128, dtype='fp32',
      pooled=False, rows_share_of_touched=None, eviction=None, optimizer=TableOptimizer(name='adam')]
  recbench.micro.embedding.LookupPasses:
    positional: [passes=5]
    others: ["**kwargs"]
  recbench.micro.ring.RingBenchmark:
    positional: [attention='hstu', tokens=8192, sequences=1, heads=32, head_dim=128, dtype='bf16', output_dtype=None,
      gradient_dtype='fp32', splits=None]
  recbench.micro.ranks.Steps:
    positional: [steps=10]
  recbench.micro.idle.IdleShare:
    positional: [start=10]
  recbench.training.faults.CollectByHand:
    positional: [every=1]
  recbench.training.faults.CompiledWindow:
    positional: [every=10]
  recbench.training.faults.DriverWorkspace:
    positional: [mib=1024]
  recbench.training.faults.GradientNorms: {}
  recbench.training.faults.GrowingBuffer:
    positional: [share=0.2]
  recbench.training.faults.KeptOutputs:
    positional: [mib=4]
  recbench.training.faults.SortedGradients:
    positional: [copies=1]
  recbench.training.faults.TritonWindow:
    positional: [every=10]

  # The fork server of another checkout loads these, and recbench.training.cli, by name.
  recbench.runner.builds.check_builds: {}
  recbench.runner.worker.has_gpu: {}
  recbench.runner.worker.resources:
    positional: [config_file]
  recbench.runner.worker.check:
    positional: [config_file]
  recbench.runner.worker.train:
    positional: [config_file, spool, launch_variables]
  recbench.runner.worker.after_training:
    positional: [spool]
  recbench.tracking.spool.Spool:
    positional: [path]

abstract methods:
  recbench.data.RecData: [batch, batch_count, describe]
  recbench.models.Model: [forward, work]
  recbench.training.RecModule: [build_model]
  recbench.kernels.Attention: [__call__]
  recbench.kernels.LayerOps: [output, project]
  recbench.embeddings.Eviction: [score]
  recbench.kernels.blocks.BlockKernel: [backward, forward]
