description: Each model with static and with dynamic tables, briefly. It needs no data and no GPU.
repeats: 1

base:
  trainer: {devices: 1, max_epochs: 1, enable_checkpointing: false}

variants:
  hstu-ranking:
    model:
      class_path: recbench.training.HSTURanking
      head: [64]
      network: &encoder {layers: 2, width: 64, heads: 2, head_dim: 32}
      tables:
        item: {dim: 32}
        action: {dim: 32}
        user: {dim: 16}
    data:
      class_path: recbench.data.SyntheticSequences
      batch_size: 32
      batches: 50
      eval_batches: 4
      lengths: &lengths {min: 1, max: 64, exponent: 1.2, tail: clamp}
      candidates: {min: 1, max: 8}
      items: &ids {max: 49999, exponent: 1.05, tail: truncate}
      actions: {max: 7}
      context: {user: *ids}
      tasks: 2
  hstu-ranking-dynamic:
    extends: hstu-ranking
    model.tables.item: &dynamic {dynamic: true, rows: 4096}

  hstu-retrieval:
    model:
      class_path: recbench.training.HSTURetrieval
      network: *encoder
      tables:
        item: {dim: 32}
    data:
      class_path: recbench.data.SyntheticSequences
      batch_size: 32
      batches: 50
      lengths: *lengths
      items: *ids
  hstu-retrieval-dynamic:
    extends: hstu-retrieval
    model.tables.item: *dynamic

  dlrm:
    model:
      class_path: recbench.training.DLRM
      network: {bottom: [64], top: [128, 64]}
      tables:
        plain: {dim: 32}
        weighted: {dim: 32}
    data:
      class_path: recbench.data.SyntheticClicks
      batch_size: 256
      batches: 50
      eval_batches: 4
      features:
        plain: {count: 6, ids: *ids, lengths: {min: 0, max: 8}}
        weighted: {count: 2, ids: *ids, lengths: {min: 0, max: 8}, weighted: true}
  dlrm-dynamic:
    extends: dlrm
    model.tables: {plain: *dynamic, weighted: *dynamic}
