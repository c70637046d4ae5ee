# The command lines of release fc96edb. A number stands for a positional argument.
# The flags of fit, validate and test are the keys in configs.yaml.

commands:
  run:
    --variant: {repeatable: true}
    --repeats: {number: int}
    --dry-run: {default: false, nargs: 0}
    --resume: {default: false, nargs: 0}
    1: {required: true}
    --size: {choices: [full, small]}
    --data: {}
    --set: {default: [], repeatable: true}
    --profile: {default: false, nargs: 0}
  compare:
    1: {required: true}
    2: {nargs: '*'}
    --metric: {default: step_ms}
    --better: {choices: [less, more]}
    --threshold: {number: float}
    --fail-on-regression: {default: false, nargs: 0}
    --log: {default: false, nargs: 0}
    --json: {default: false, nargs: 0}
    --markdown: {default: false, nargs: 0}
    --csv: {default: false, nargs: 0}
    --html: {}
  explain:
    1: {required: true}
    --against: {}
    --threshold: {number: float}
    --json: {default: false, nargs: 0}
  bisect:
    --good: {required: true}
    --bad: {required: true}
    --repo: {default: .}
    --variant: {}
    --repeats: {number: int}
    --threshold: {number: float}
    1: {required: true}
    --size: {choices: [full, small]}
    --data: {}
    --set: {default: [], repeatable: true}
    --profile: {default: false, nargs: 0}
  plan:
    --gpus: {number: int, required: true}
    --variant: {}
    --gpus-per-node: {default: 8, number: int}
    --gpu-memory: {default: 79.2, number: float}
    --host-memory: {default: 1024, number: float}
    --json: {default: false, nargs: 0}
    1: {required: true}
    --size: {choices: [full, small]}
    --data: {}
    --set: {default: [], repeatable: true}
  describe:
    1: {required: true}
    --json: {default: false, nargs: 0}
    --write-config: {}
    --scale: {number: float}
    --kind: {choices: [clicks, interactions]}
    --user: {}
    --item: {}
    --time: {}
    --time-format: {}
    --label: {}
    --dense: {}
    --categorical: {}
  sync:
    --redirect: {default: false, nargs: 0}
  list: {}
  doctor:
    --fetch: {default: false, nargs: 0}
  ui:
    --port: {default: 5000, number: int}
  fit: {}
  validate: {}
  test: {}

# For `python -m MODULE` and `python FILE`.
programs:
  recbench.micro.balancer:
    --ranks: {default: [2, 16, 128], nargs: +, number: int}
    --batch-size: {default: 32, number: int}
    --steps: {default: 1000, number: int}
  recbench.micro.callback:
    --device: {default: varies, choices: [cpu, cuda]}
    --rounds: {default: 40, number: int}
  recbench.micro.compare:
    --runs: {default: 20, number: int}
    --variants: {default: 4, number: int}
    --steps: {default: 100000, number: int}
    --rounds: {default: 5, number: int}
  recbench.micro.remap:
    --ids: {default: 104857, number: int}
    --capacity: {default: 1000000, number: int}
    --batches: {default: 20, number: int}
  recbench.runner.bare_loop:
    1: {required: true}
    --variant: {}
    --rounds: {default: 7, number: int}
    --set: {default: [], repeatable: true}
  recbench.analysis.calibration:
    1: {nargs: '?'}
    --trials: {default: 1000, number: int}
  recbench.analysis.splits:
    1: {required: true}
  benchmarks/load_interactions.py:
    --rows: {default: [2000000, 20000000], nargs: +, number: int}
    --kinds: {default: [csv, dat, gzip, strings, dates, parquet], choices: [csv, dat, dates, gzip, parquet, strings], nargs: +}
  benchmarks/long_run.py:
    --steps: {default: 100000, number: int}
    --without-training: {default: false, nargs: 0}
    --columns: {default: 13, number: int}

make:
  targets: [experiment, ui, test, test-slow, test-install, lint, setup]
  variables: [NAME, DATA, ARGS, BUILD, PYTHON]

experiments:
  attention:
    variants: [default]
  balancer:
    variants: [balanced, unbalanced]
  comms:
    variants: [all-gather, all-reduce, all-to-all, all-to-all-skewed, jagged-all-to-all, overlap-async,
      overlap-host-read, overlap-side-stream, overlap-sync, pooled-all-to-all, reduce-scatter]
  criteo:
    variants: [dlrm]
  dlrm:
    variants: [base, sparse-dist]
  embedding:
    variants: [cached-20, cached-80, cached-80-steep, device, device-evicting, device-flat, fbgemm-cached-20,
      fbgemm-cached-80, fbgemm-cached-80-steep, fbgemm-device, fbgemm-device-flat, fbgemm-host, host]
  embedding-bound:
    variants: [bags-of-1, bags-of-16, bags-of-2, bags-of-32, bags-of-4, bags-of-64, bags-of-8]
  hstu:
    variants: [base, fixed-length, fixed-length-recompute, sparse-dist]
  hstu-ladder:
    variants: [balancer, baseline, embedding-cache, fused-layer, prefetch, recompute, tensor-parallel,
      tuned-attention]
  hstu-layer:
    variants: [fused, layer-recompute, plain, selective-recompute]
  kvzch:
    variants: [base-inplace, kvzch-base, kvzch-prefetch, kvzch-sdd, regular-base, regular-sdd]
  movielens:
    variants: [hstu]
  movielens-1m:
    variants: [published, wider]
  parallel:
    variants: [context-1x2, context-2x1, data, data-balanced, tensor, tensor-sequence]
  regressions:
    variants: [driver-malloc, extra-kernel, fragmented, garbage, healthy, host-sync, leak, recompile,
      starved-loader, triton-recompile]
  ring-attention:
    variants: [hstu, hstu-bf16-gradients, softmax, softmax-bf16-gradients]
  smoke:
    variants: [dlrm, dlrm-dynamic, hstu-ranking, hstu-ranking-dynamic, hstu-retrieval, hstu-retrieval-dynamic]
