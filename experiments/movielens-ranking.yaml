description: HSTU ranking on real ratings, with AUC against the items' mean ratings. On DATA=PATH, or else downloads MovieLens 100K.
repeats: 1

# To tune it, set holdout to leave_two_out, which leaves the reported ratings unseen.
base:
  trainer: {devices: 1, max_epochs: 30, check_val_every_n_epoch: 10, enable_checkpointing: false}
  model:
    class_path: recbench.training.HSTURanking
    init_args:
      network: {layers: 2, width: 64, heads: 1, head_dim: 64, dropout: 0.3}
      head: [64]
      tables:
        item: {dim: 32}
        action: {dim: 32}
      optimizer: {name: adam, lr: 0.002}
      table_optimizer: {name: rowwise_adagrad, lr: 0.03}
  data:
    class_path: recbench.data.InteractionLog
    init_args:
      batch_size: 64
      max_items: 64
      candidates: 10
      holdout: leave_last_out
      download: movielens-100k
      # A rating is the label of a candidate, and the action of an event in the history.
      columns: {label: rating, threshold: 4, action: rating}

variants:
  hstu: {}
