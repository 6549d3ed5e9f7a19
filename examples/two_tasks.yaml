# This run trains on two tasks of reasoning-gym at once. Write their rows first:
#   python examples/two_tasks.py
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train:
    - name: sums
      path: data/two_tasks/sums-train.jsonl
      reward: &sums {fn: "examples/two_tasks.py:score_sum"}
    - name: spelling
      path: data/two_tasks/spelling-train.jsonl
      env: &spelling {fn: "examples/two_tasks.py:Spelling", max_turns: 2}
  eval:
    - {name: sums, path: data/two_tasks/sums-test.jsonl, reward: *sums}
    - {name: spelling, path: data/two_tasks/spelling-test.jsonl, env: *spelling}
  max_prompt_tokens: 128
batch: {prompts: 8, samples_per_prompt: 8}
rollout: {max_new_tokens: 64}
learner: {lr: 1.0e-5}
run: {steps: 40}
eval: {every_steps: 20}
