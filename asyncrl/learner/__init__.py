"""The learner role: one Megatron rank. Nothing else in asyncrl imports Megatron."""
