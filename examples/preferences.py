"""This judge of two responses prefers the shorter of those that have the right answer in them.

asyncrl train data.train=examples/capitals.jsonl algo.loss=dpo \
    reward.fn=compare reward.args.fn=examples/preferences.py:shorter
"""


def shorter(prompt, first, second, row):
    one, other = ((row["answer"] in text, -len(text)) for text in (first, second))
    return "tie" if one == other else "first" if one > other else "second"
