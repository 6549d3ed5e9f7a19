"""An episode has several turns: with an environment, with tools, or driven by the user's code."""
