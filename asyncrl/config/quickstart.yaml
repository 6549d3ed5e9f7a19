# Teach a 135M-parameter model two-digit addition. Two CPU cores are enough.
run:
  steps: 20
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: arithmetic
batch:
  prompts: 4
  samples_per_prompt: 8
rollout:
  max_new_tokens: 24
learner:
  lr: 1.0e-5
staleness:
  max_lag: 1
