# Qwen3.5-35B-A3B on DAPO's problems, as text only, with responses of up to 8,192 tokens.
# Hardware: 8 nodes, each with 8 GPUs of 80 GB; 2 nodes train and 6 sample. A sampling node stages
# up to two copies of the model (140 GB) in /dev/shm. Checked, but never run on GPUs.
# Install flash-linear-attention for the learner, or its linear attention runs in plain torch.
#   asyncrl slurm configs/qwen3.5-35b-a3b-64gpu.yaml slurm.partition=... --submit
run:
  steps: 1600
  launcher: ray
  device: cuda
model:
  path: Qwen/Qwen3.5-35B-A3B
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
  eval: math-ai/aime25
  max_prompt_tokens: 2048
reward:
  workers: 4
batch:
  prompts: 128
  samples_per_prompt: 16
rollout:
  engine: sglang
  replicas: 24
  tensor_parallel: 2
  max_new_tokens: 8192
  max_running: 128
  chunk_tokens: 256
learner:
  tensor_parallel: 2
  pipeline_parallel: 2
  data_parallel: 4
  expert_parallel: 8
  replay_routing: true
  lr: 1.0e-6
  warmup_steps: 40
  weight_decay: 0.1
  micro_batch_tokens: 20480
  megatron_args:
    use_distributed_optimizer: true
    recompute_granularity: full
    recompute_method: uniform
    recompute_num_layers: 1
algo:
  preset: dapo
  proximal: interpolated  # token weights then correct for the lag, and the clip does not
# The planner chose these and the split, for H100s and --lengths p10=600,p50=2000,p90=6000.
staleness:
  max_lag: 8
  lead: 5
  publish_every: 4
eval:
  every_steps: 80
  temperature: 1.0
  top_p: 0.7
  samples: 32
log:
  routes: false  # they would take about 2 GB a step
cluster:
  gpus_per_node: 8
  gpu_memory_gb: 80
slurm:
  time: "24:00:00"
  lead_s: 1200
  cpus_per_gpu: 8
  sbatch: [--exclusive]
