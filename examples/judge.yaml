# An LLM judge behind an OpenAI-compatible API. Start a server, such as
#   python -m sglang.launch_server --model-path Qwen/Qwen2.5-7B-Instruct --port 30000
# and then, from the checkout:
#   asyncrl train examples/judge.yaml
run:
  steps: 10
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: examples/capitals.jsonl
reward:
  fn: judge
  args:
    url: http://127.0.0.1:30000/v1
    prompt: |
      Question: {{ question }}
      The right answer: {{ answer }}
      A pupil wrote: {{ response }}
      Is the pupil right? Reply with yes or no.
    request: {max_tokens: 8}
batch:
  prompts: 2
  samples_per_prompt: 8
rollout:
  max_new_tokens: 16
learner:
  lr: 1.0e-5
