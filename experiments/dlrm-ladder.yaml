description: What each optimisation buys on the shape of MLPerf's DLRM-DCNv2, from plain TorchRec to a step in CUDA graphs.
repeats: 3
threshold: 0.02

base:
  trainer: {precision: bf16-mixed, devices: 1, max_epochs: 1, enable_checkpointing: false}
  perf: {warmup_steps: 40}
  model:
    class_path: recbench.training.DLRM
    init_args:
      network: {interaction: dcn, bottom: [512, 256], top: [1024, 1024, 512, 256], cross_layers: 3, cross_rank: 512}
      tables:
        large: {dim: 128}
        medium: {dim: 128}
        small: {dim: 128}
      table_kernels: fbgemm
      # Slow enough that the model does not learn the pool by heart, and train on vanishing gradients.
      optimizer: {name: adagrad, lr: 0.0004}
      table_optimizer: {name: adagrad, lr: 0.0001}
  data:
    class_path: recbench.data.SyntheticClicks
    init_args:
      batch_size: 6912
      batches: 400
      pool: 30
      # MLPerf's rows and bag sizes. Its five tables of 40M rows have one GPU's eighth here.
      features:
        c0: {group: large, ids: &zipf {max: 4999999, exponent: 1.05, tail: truncate}, lengths: {min: 3, max: 3}}
        c1: {group: small, ids: {<<: *zipf, max: 39059}, lengths: {min: 2, max: 2}}
        c2: {group: small, ids: {<<: *zipf, max: 17294}}
        c3: {group: small, ids: {<<: *zipf, max: 7423}, lengths: {min: 2, max: 2}}
        c4: {group: small, ids: {<<: *zipf, max: 20264}, lengths: {min: 6, max: 6}}
        c5: {group: small, ids: {<<: *zipf, max: 2}}
        c6: {group: small, ids: {<<: *zipf, max: 7121}}
        c7: {group: small, ids: {<<: *zipf, max: 1542}}
        c8: {group: small, ids: {<<: *zipf, max: 62}}
        c9: {group: large, ids: *zipf, lengths: {min: 7, max: 7}}
        c10: {group: large, ids: {<<: *zipf, max: 3067955}, lengths: {min: 3, max: 3}}
        c11: {group: medium, ids: {<<: *zipf, max: 405281}, lengths: {min: 8, max: 8}}
        c12: {group: small, ids: {<<: *zipf, max: 9}}
        c13: {group: small, ids: {<<: *zipf, max: 2208}, lengths: {min: 6, max: 6}}
        c14: {group: small, ids: {<<: *zipf, max: 11937}, lengths: {min: 9, max: 9}}
        c15: {group: small, ids: {<<: *zipf, max: 154}, lengths: {min: 5, max: 5}}
        c16: {group: small, ids: {<<: *zipf, max: 3}}
        c17: {group: small, ids: {<<: *zipf, max: 975}}
        c18: {group: small, ids: {<<: *zipf, max: 13}}
        c19: {group: large, ids: *zipf, lengths: {min: 12, max: 12}}
        c20: {group: large, ids: *zipf, lengths: {min: 100, max: 100}}
        c21: {group: large, ids: *zipf, lengths: {min: 27, max: 27}}
        c22: {group: medium, ids: {<<: *zipf, max: 590151}, lengths: {min: 10, max: 10}}
        c23: {group: small, ids: {<<: *zipf, max: 12972}, lengths: {min: 3, max: 3}}
        c24: {group: small, ids: {<<: *zipf, max: 107}}
        c25: {group: small, ids: {<<: *zipf, max: 35}}

small:
  trainer: {accelerator: cpu, precision: 32-true}
  perf: {warmup_steps: 10}
  model:
    network: {bottom: [64], top: [256, 128], cross_layers: 2, cross_rank: 32}
    tables: {large.dim: 16, medium.dim: 16, small.dim: 16}
  data:
    batch_size: 256
    batches: 60
    features:
      c0.ids.max: 99999
      c9.ids.max: 99999
      c10.ids.max: 99999
      c11.ids.max: 49999
      c19.ids.max: 99999
      c20.ids.max: 99999
      c21.ids.max: 99999
      c22.ids.max: 49999

variants:
  torchrec: {}
  compile: {extends: torchrec, model.compile: true}
  cuda-graph: {extends: compile, needs: {gpu: true}, model.cuda_graph: true}
  fused-pipeline: {extends: cuda-graph, model.pipeline: fused_sparse_dist}
  semi-sync: {extends: fused-pipeline, model.pipeline: semi_sync}
  # Under the base pipeline, the lookups and their updates go inside the graphs.
  lean-sparse: {extends: semi-sync, model: {pipeline: base, table_kernels: recbench, lookup_dtype: bf16}}
  # The last rung again, under harder conditions.
  dynamic-tables:
    extends: lean-sparse
    model.tables:
      large: {dynamic: true, rows: 5000000}
      medium: {dynamic: true, rows: 600000}
      small: {dynamic: true, rows: 40000}
    small:
      model.tables: {large.rows: 100000, medium.rows: 50000}
  fresh-batches:
    extends: lean-sparse
    data: {pool: null, workers: 12}
    small: {data.workers: 1}
