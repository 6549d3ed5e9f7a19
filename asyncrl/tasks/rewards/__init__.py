"""Reward functions: ours, and those written for other trainers."""
