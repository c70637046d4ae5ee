description: A million lookups, forward and backward, by placement, cache size and skew, beside FBGEMM's static tables.
repeats: 1

base:
  trainer: {strategy: auto, devices: 1, max_epochs: 1, enable_checkpointing: false}
  # The first pass inserts the ids, and the second settles the caches.
  perf: {warmup_steps: 2}
  model:
    class_path: recbench.micro.embedding.EmbeddingBenchmark
    init_args:
      dim: 128
      optimizer: {name: adam, lr: 0.001}
  data:
    class_path: recbench.micro.embedding.LookupPasses
    init_args:
      batch_size: 104857
      batches: 100
      passes: 5
      features:
        ids:
          count: 10
          ids: {max: 999999, exponent: 1.05, tail: truncate}

small:
  trainer: {accelerator: cpu}
  model: {dim: 32, optimizer.name: rowwise_adagrad}
  data: {batch_size: 4096, batches: 20, features.ids.count: 2}

variants:
  fbgemm-device: {model.kernel: fbgemm}
  device: {extends: fbgemm-device, model.kernel: recbench}
  # Too small for the ids that the batches hold, so that every batch inserts and evicts.
  device-evicting: {extends: device, model.rows_share_of_touched: 0.5}

  fbgemm-host:
    sizes: [full]
    model: {kernel: fbgemm, placement: host}
    data.features.ids.ids.max: 1999999
  host: {extends: fbgemm-host, model.kernel: recbench}

  fbgemm-cached-80: {extends: fbgemm-host, sizes: [full], model: {placement: cached, cached_share_of_touched: 0.8}}
  cached-80: {extends: fbgemm-cached-80, model.kernel: recbench}
  fbgemm-cached-20: {extends: fbgemm-cached-80, sizes: [full], model.cached_share_of_touched: 0.2}
  cached-20: {extends: fbgemm-cached-20, model.kernel: recbench}

  fbgemm-device-flat: {extends: fbgemm-device, data.features.ids.ids.exponent: 0.5}
  device-flat: {extends: fbgemm-device-flat, model.kernel: recbench}
  fbgemm-cached-80-steep: {extends: fbgemm-cached-80, sizes: [full], data.features.ids.ids.exponent: 1.2}
  cached-80-steep: {extends: fbgemm-cached-80-steep, model.kernel: recbench}
