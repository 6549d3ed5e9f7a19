# Teach a 135M-parameter model two-digit addition. Two CPU cores are enough.
run:
  steps: 28
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: arithmetic
batch:
  prompts: 4
  samples_per_prompt: 8
rollout:
  max_new_tokens: 24
  temperature: 0.8
learner:
  lr: 5.0e-6
staleness:
  max_lag: 2
