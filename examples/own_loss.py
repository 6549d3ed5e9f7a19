"""This file shows how to bring your own loss and advantage.

asyncrl train algo.loss=examples/own_loss.py:soft_gate algo.proximal=sampler \
    algo.advantage=examples/own_loss.py:length_weighted
"""

import torch


def soft_gate(tokens):
    """SAPO puts a sigmoid of the ratio in place of PPO's clip. Each token gets one loss."""
    sharpness = torch.where(tokens.advantages > 0, 1.0, 1.05)
    return -tokens.advantages * 4 / sharpness * torch.sigmoid(sharpness * (tokens.ratio - 1))


def length_weighted(rewards, lengths):
    """OPO's baseline counts each response by its length."""
    pairs = zip(rewards, lengths, strict=True)
    baseline = sum(reward * length for reward, length in pairs) / max(sum(lengths), 1)
    return [reward - baseline for reward in rewards]
