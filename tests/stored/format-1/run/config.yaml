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
  system_prompt: null
  prompt_template: null
  chat_template: null
  chat_template_args: {}
reward:
  fn: reward.py:compute_score
  args: {}
  timeout_s: 30.0
  retries: 1
  workers: 1
  max_workers: null
env:
  fn: null
  args: {}
  tools: []
  max_turns: 8
  max_concurrent: 8
  timeout_s: 60.0
  max_observation_tokens: 1024
filter:
  keep: all
  score: null
  low: 0.01
  high: 0.99
  patience_steps: 20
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
  temperature: 0.0
  top_p: 1.0
  samples: 1
  max_new_tokens: null
  pass_score: 1.0
  target: null
faults:
  max_restarts: 5
  max_repeats: 5
  frozen_s: 30.0
  stall_s: 600.0
  start_s: 1800.0
cluster:
  address: null
  gpus_per_node: null
  interface: null
  queue_env: {}
  rollout_env: {}
  learner_env: {}
slurm:
  partition: null
  account: null
  time: '4:00:00'
  lead_s: 300
  max_requeues: 3
  spare_nodes: 0
  cpus_per_gpu: 4
  sbatch: []
  setup: []
  container: none
  image: null
  mounts: []
