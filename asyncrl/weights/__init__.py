"""This package carries weights from the learner to the replicas, as buckets of safetensors."""
