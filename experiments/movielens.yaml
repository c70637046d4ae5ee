description: HSTU retrieval on real interactions, with HR@10 and NDCG@10. On DATA=PATH, or else downloads MovieLens 100K.
repeats: 1

# The settings were chosen on each user's second-last item (holdout: leave_two_out), not on the one reported.
base:
  trainer: {devices: 1, max_epochs: 60, check_val_every_n_epoch: 10, enable_checkpointing: false}
  model:
    class_path: recbench.training.HSTURetrieval
    init_args:
      network: {layers: 2, width: 64, heads: 1, head_dim: 64, dropout: 0.4}
      negatives: 256
      temperature: 0.15
      tables:
        item: {dim: 64}
      optimizer: {name: adam, lr: 0.005}
      table_optimizer: {name: rowwise_adagrad, lr: 0.05}
  data:
    class_path: recbench.data.InteractionLog
    init_args: {batch_size: 64, max_items: 200, holdout: leave_last_out, download: movielens-100k}

variants:
  hstu: {}
