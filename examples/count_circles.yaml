# This run teaches SmolVLM to count circles. Draw the images first:
#   python examples/count_circles.py
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  train: data/count_circles/train.jsonl
  eval: data/count_circles/test.jsonl
  # One tile of 256 pixels makes 16 tokens, and is cheap enough for a CPU.
  image_args: {do_image_splitting: false, max_image_size: {longest_edge: 256}}
reward:
  fn: examples/count_circles.py:compute_score
batch: {prompts: 10, samples_per_prompt: 8}
rollout: {max_new_tokens: 4}
learner: {lr: 4.0e-6, lr_schedule: linear, freeze_vision: true}
staleness: {max_lag: 1}
run: {steps: 40}
eval: {every_steps: 20}
