"""A game of several turns: find a digit, with a hint after each guess.

asyncrl train env.fn=examples/guessing_game.py:GuessTheDigit env.max_turns=4 \
    rollout.max_new_tokens=128
"""

import re


class GuessTheDigit:
    def reset(self, row: dict) -> str:
        self.secret = int(row["answer"]) % 10  # from the row, so that a group plays one game
        return "I am thinking of a digit from 0 to 9. Guess it. Reply with the digit only."

    def step(self, action: str) -> tuple[str, float, bool]:
        digits = re.findall(r"\d", action)
        if len(digits) != 1:
            return "Reply with one digit.", -0.2, False
        if int(digits[0]) == self.secret:
            return "Right.", 1.0, True
        return "Higher." if int(digits[0]) < self.secret else "Lower.", -0.1, False
