description: Latency and bandwidth of the collectives over sizes, and how much of an all-to-all hides behind compute.
repeats: 3

base:
  trainer:
    strategy: {class_path: recbench.parallel.launch.RankStrategy}
    max_epochs: 1
    enable_checkpointing: false
  perf: {warmup_steps: 2}
  model:
    class_path: recbench.micro.comms.CollectiveBenchmark
    init_args:
      sizes: [1KiB, 16KiB, 256KiB, 1MiB, 4MiB, 16MiB, 64MiB, 256MiB]
      iterations: 10
  data:
    class_path: recbench.micro.ranks.Steps
    init_args: {steps: 22}

small:
  trainer: {accelerator: cpu, devices: 2}
  model: {sizes: [1KiB, 64KiB, 1MiB, 4MiB], iterations: 3}

variants:
  all-to-all: {}
  all-to-all-skewed: {model.collective: all_to_all_skewed}
  jagged-all-to-all: {model.collective: jagged}
  pooled-all-to-all: {model.collective: pooled}
  all-reduce: {model.collective: all_reduce}
  all-gather: {model.collective: all_gather}
  reduce-scatter: {model.collective: reduce_scatter}

  overlap-sync:
    model:
      class_path: recbench.micro.comms.OverlapBenchmark
      init_args: {mode: sync, size: 64MiB, width: 4096, products: 32}
    small:
      model: {size: 4MiB, width: 256, products: 16, iterations: 3}
  overlap-async: {extends: overlap-sync, model.mode: async}
  overlap-side-stream: {extends: overlap-sync, sizes: [full], model.mode: side_stream}
  overlap-host-read: {extends: overlap-sync, model.mode: host_read}
