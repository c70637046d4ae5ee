description: Tiled ring attention under every a×b split of the ranks, hop by hop, with the best split named.
repeats: 3

base:
  trainer:
    strategy: {class_path: recbench.parallel.launch.RankStrategy}
    max_epochs: 1
    enable_checkpointing: false
  perf: {warmup_steps: 2}
  model:
    class_path: recbench.micro.ring.RingBenchmark
    init_args: {tokens: 8192, heads: 32, head_dim: 128, dtype: bf16, gradient_dtype: fp32}
  data:
    class_path: recbench.micro.ranks.Steps
    init_args: {steps: 7}

small:
  trainer: {accelerator: cpu, devices: 4}
  model: {tokens: 256, sequences: 3, heads: 4, head_dim: 64, dtype: fp32}

variants:
  hstu: {}
  hstu-bf16-gradients: {extends: hstu, model.gradient_dtype: bf16}
  softmax: {model.attention: softmax}
  softmax-bf16-gradients: {extends: softmax, model.gradient_dtype: bf16}
