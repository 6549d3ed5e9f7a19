# On-policy distillation of a 360M model into a 135M one, with no reward. From the checkout:
#   asyncrl train examples/distil.yaml
# Each evaluation prints the held-out KL divergence to the teacher. Two CPU cores are enough.
run:
  steps: 28
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: arithmetic
reward:
  fn: none
algo:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  advantage: none
batch:
  prompts: 8
  samples_per_prompt: 4
rollout:
  max_new_tokens: 24
learner:
  lr: 1.0e-5
staleness:
  max_lag: 2
eval:
  every_steps: 14
  temperature: 1.0
