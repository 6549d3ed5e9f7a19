# The shape of a cluster run, on a CPU: an SGLang server, and a learner in two pipeline stages.
# Add your data: ./run train configs/sglang-cpu.yaml data.train=gsm8k/train.jsonl
run:
  steps: 3
  device: cpu
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: arithmetic
batch:
  prompts: 4
  samples_per_prompt: 8
rollout:
  engine: sglang
  max_new_tokens: 128
learner:
  pipeline_parallel: 2
  lr: 1.0e-5
eval:
  every_steps: 0
