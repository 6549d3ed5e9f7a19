# Qwen2.5-1.5B on GSM8K. Hardware: one node with 8 GPUs of 80 GB; 4 train and 4 sample.
# Checked, but never run on GPUs.
#   asyncrl train configs/qwen2.5-1.5b-8gpu.yaml        (or: asyncrl slurm ... --submit)
run:
  steps: 500
  device: cuda
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: openai/gsm8k:main@train
  eval: openai/gsm8k:main@test
  max_prompt_tokens: 512
  prompt_template: '{{ content }} Think step by step, and put the final answer in \boxed{}.'
batch:
  prompts: 64
  samples_per_prompt: 8
rollout:
  engine: sglang
  replicas: 4
  max_new_tokens: 1024
  max_running: 256
learner:
  data_parallel: 4
  lr: 1.0e-6
  micro_batch_tokens: 8192
staleness:
  max_lag: 2
cluster:
  gpu_memory_gb: 80
slurm:
  cpus_per_gpu: 8
