run:
  dir: run
  steps: 1000
  seed: 0
  launcher: local
  device: cpu
model:
  path: model
  overrides: {}
data:
  train: data.jsonl
  eval: null
  prompt_key: null
  answer_key: null
  max_prompt_tokens: null
reward:
  fn: reward.py:compute_score
  timeout_s: 30.0
  workers: 1
batch:
  prompts: 2
  samples_per_prompt: 4
rollout:
  engine: embedded
  replicas: 1
  tensor_parallel: 1
  dtype: float32
  max_new_tokens: 120
  temperature: 1.0
  max_running: 64
  chunk_tokens: 4
  sglang_python: null
  sglang_args: {}
learner:
  tensor_parallel: 1
  pipeline_parallel: 2
  data_parallel: 1
  dtype: float32
  lr: 0.001
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  max_grad_norm: 1.0
  micro_batch_tokens: 4096
  share_prefixes: true
  megatron_args:
    adam_eps: 1.0e-05
algo:
  ratio_cap: 2.0
weights:
  dtype: float32
staleness:
  max_lag: 2
  overdue: wait
  publish_every: 1
checkpoint:
  every_steps: 0
  every_minutes: 15.0
  keep_last: 1
  keep_best: true
eval:
  every_steps: 0
faults:
  max_restarts: 5
  max_repeats: 5
  frozen_s: 30.0
  stall_s: 600.0
  start_s: 1800.0
