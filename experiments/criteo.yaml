description: DLRM on a real click log, with AUC and normalised entropy. Give the file with DATA=PATH.
repeats: 1

# One epoch, as is usual for click models: a second one learns the rare ids by heart.
base:
  trainer: {devices: 1, max_epochs: 1, enable_checkpointing: false}
  perf: {warmup_steps: 3}
  model:
    class_path: recbench.training.DLRM
    init_args:
      network: {interaction: dot, bottom: [512, 256, 64], top: [512, 256]}
      tables:
        categorical: {dim: 16, init_range: 0.01}
      optimizer: {name: adam, lr: 0.001}
      table_optimizer: {name: rowwise_adagrad, lr: 0.02}
  data:
    class_path: recbench.data.ClickLog
    init_args: {batch_size: 2048, workers: 2, val_share: 0.1, test_share: 0.1}

small:
  trainer: {accelerator: cpu}
  model.network: {bottom: [64], top: [128, 64]}
  model.optimizer.lr: 0.005
  data: {batch_size: 128, workers: 0, max_ids: 100000}

variants:
  dlrm: {}
  fast:
    model: {compile: true, cuda_graph: true, table_kernels: recbench}
    data.workers: 6
    small: {model.cuda_graph: false, data.workers: 0}
