"""Your own prompts, and a reward as verl would call it: name the capital, in few words.

asyncrl train data.train=examples/capitals.jsonl reward.fn=examples/own_reward.py:compute_score
"""


def compute_score(data_source: str, solution_str: str, ground_truth: str, extra_info: dict) -> dict:
    is_right = ground_truth.lower() in solution_str.lower()
    words = len(solution_str.split())
    return {"score": is_right - 0.02 * words, "right": is_right, "words": words}
