# Teach a 135M-parameter model to write GSM8K's worked solutions. Two CPU cores are enough.
#     asyncrl sft examples/sft.yaml
run:
  steps: 40
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: openai/gsm8k:main@train
  eval: openai/gsm8k:main@test
batch:
  prompts: 8
learner:
  lr: 1.0e-4
  warmup_steps: 4
  lr_schedule: cosine
  micro_batch_tokens: 1024
eval:
  every_steps: 40
