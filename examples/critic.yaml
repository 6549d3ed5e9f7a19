# PPO's critic learns the quickstart's task with one response for each prompt, on two CPU cores.
base: ../configs/quickstart.yaml
run:
  steps: 16
batch:
  prompts: 32
  samples_per_prompt: 1
algo:
  advantage: gae
critic:
  lr: 1.0e-4  # The value head starts at zero, and has only 16 steps to catch up with the rewards.
