"""Weights on their way from the learner to a replica, as buckets of safetensors."""
