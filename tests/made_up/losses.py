"""These losses keep what they are given in `SEEN`, with an entry for each micro-batch."""

import torch

SEEN = []


def policy_gradient(tokens):
    seen = {key: getattr(tokens, key) for key in ("ids", "responses", "groups", "logprobs")}
    SEEN.append({key: x.detach().numpy() for key, x in (seen | dict(tokens.streams)).items()})
    return -tokens.advantages * tokens.logprobs


def against_the_group(tokens):
    """Each token's loss depends on the mean log-probability of its whole group."""
    in_same_group = (tokens.groups[:, None] == tokens.groups).float()
    group_mean = in_same_group @ tokens.logprobs / in_same_group.sum(dim=1)
    return policy_gradient(tokens) * torch.sigmoid(tokens.logprobs - group_mean)


def early_tokens_first(rewards, lengths):
    """Give each token an advantage. Those of a response of odd length add up to 0."""
    return [
        [reward * ((length - 1) / 2 - at) / 8 for at in range(length)]
        for reward, length in zip(rewards, lengths, strict=True)
    ]
