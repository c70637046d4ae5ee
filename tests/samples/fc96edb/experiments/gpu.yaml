description: What only a GPU records.

base:
  trainer: {accelerator: gpu, devices: 1, max_epochs: 1, enable_checkpointing: false}
  perf: {warmup_steps: 1, profile_steps: 2}
  model: {class_path: DLRM, init_args: {network: {bottom: [8], top: [8]}, tables: {ids: {dim: 8}}}}
  data: {class_path: SyntheticClicks, init_args: {batch_size: 64, batches: 10, features: {ids: {ids: {max: 999}}}}}
