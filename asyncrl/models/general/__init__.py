"""The general route runs any causal language model as transformers builds it.

The learner takes this route with `learner.layers=transformers`, and the embedded engine always.
"""
