"""Plain transformers computes each objective from its paper, one sequence and token at a time."""

import statistics

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from tests.learner.common import ADAM, TEMPERATURE
from tests.support import reference


class PlainLearner:
    """This learner takes the same settings and groups as ours, and shares no code with it."""

    def __init__(self, config):
        self.config, self.algo = config, config.algo
        self.policy = reference.load(config.model.path)
        self.reference = reference.load(config.algo.reference or config.model.path)
        self.optimizer = reference.adamw(self.policy, **ADAM)
        self.steps, self.critic = 0, None
        if self.algo.advantage == "gae":
            body = reference.load(config.critic.path or config.model.path).model
            head = torch.nn.Linear(body.config.hidden_size, 1)
            torch.nn.init.zeros_(head.weight), torch.nn.init.zeros_(head.bias)
            self.critic = torch.nn.ModuleDict({"model": body, "value_head": head})
            self.critic_optimizer = reference.adamw(self.critic, **ADAM | {"lr": config.critic.lr})

    def step(self, rounds):
        """Train on one step, and return its metrics and the policy's clipped gradient."""
        groups = [group for groups in rounds for group in groups]
        self.metrics, self.steps = {}, self.steps + 1
        is_on_pairs = self.algo.loss in ("dpo", "ipo", "simpo")
        loss = self._pair_loss(groups) if is_on_pairs else self._policy_loss(groups)
        if self.steps <= self.config.critic.warmup_steps:
            return self.metrics, None
        self.metrics |= {"loss": loss.item()}
        self.metrics["grad_norm"] = _update(self.policy, self.optimizer, loss)
        return self.metrics, {name: x.grad for name, x in self.policy.named_parameters()}

    def _pair_loss(self, groups):
        method, losses, margins = self.algo.method, [], []
        beta = method.preference_beta
        for group in groups:
            ranked = sorted(group.trajectories, key=lambda response: -response.reward)
            while len(ranked) > 1 and ranked[0].reward > ranked[-1].reward:
                pair = ranked.pop(0), ranked.pop()
                now = [_logprobs(self.policy, group, x) for x in pair]
                first = [_logprobs(self.reference, group, x).detach() for x in pair]
                gap = (now[0] - first[0]).sum() - (now[1] - first[1]).sum()
                if method.loss == "simpo":
                    margins.append(beta * now[0].mean() - beta * now[1].mean())
                    losses.append(-logsigmoid(margins[-1] - method.preference_margin))
                elif method.loss == "dpo":
                    margins.append(beta * gap)
                    losses.append(-logsigmoid(beta * gap))
                else:
                    margins.append(gap)
                    losses.append((gap - 1 / (2 * beta)) ** 2)
        self.metrics["preference/pairs"] = len(losses)
        self.metrics["preference/margin"] = torch.stack(margins).mean().item()
        return torch.stack(losses).mean()

    def _policy_loss(self, groups):
        responses = [(group, x) for group in groups for x in group.trajectories]
        now = torch.cat([_logprobs(self.policy, *each) for each in responses])
        sampler = torch.cat([_sampled(x, x.logprobs) for _, x in responses])
        self._errors = []
        advantages = torch.cat([own for group in groups for own in self._advantages(group)])
        if self.critic:
            loss = torch.cat(self._errors).square().mean() / 2
            self.metrics["critic/loss"] = loss.item()
            self.metrics["critic/grad_norm"] = _update(self.critic, self.critic_optimizer, loss)
        if self.algo.method.whiten:
            advantages = (advantages - advantages.mean()) / advantages.std(correction=0)
        if self.config.distils:
            teacher = torch.cat([_stream(x, "teacher_logprobs", np.nan) for _, x in responses])
            advantages = advantages + self.algo.teacher_coef * (teacher - now.detach()).nan_to_num()
            self.metrics["kl/teacher"] = (sampler - teacher).nanmean().item()
        ratio = (now - sampler).exp()
        if self.algo.loss == "ppo":
            loss = torch.max(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))
            return torch.where(advantages < 0, loss.minimum(-3 * advantages), loss).mean()
        return -(ratio.detach().clamp(max=2) * advantages * now).mean()

    def _advantages(self, group):
        algo, responses = self.algo, group.trajectories
        penalties = [
            algo.kl_reward_coef
            * (_sampled(x, x.logprobs) - _logprobs(self.reference, group, x).detach())
            for x in responses
        ]
        totals = [x.reward - own.sum().item() for x, own in zip(responses, penalties, strict=True)]
        for response, penalty, total in zip(responses, penalties, totals, strict=True):
            if algo.advantage in ("gae", "reinforce_pp"):
                yield self._from_returns(group, response, penalty)
            elif "token_advantages" in response.streams:
                yield _stream(response, "token_advantages", 0)
            elif algo.method.advantage == "grpo" and algo.kl_reward_coef:
                spread = statistics.stdev(totals) + 1e-6 if len(totals) > 1 else 1
                yield torch.full_like(penalty, (total - statistics.mean(totals)) / spread)
            else:  # The queue has given the advantage.
                yield response.advantage - penalty.flip(0).cumsum(0).flip(0)

    def _from_returns(self, group, response, penalty):
        rewards = _stream(response, "token_rewards", 0)
        rewards[-1] += response.reward - rewards.sum()
        values = torch.zeros_like(rewards)
        if self.critic:
            ids = torch.tensor([[*group.prompt.tokens, *response.tokens]])
            hidden = self.critic.model(ids).last_hidden_state[0, len(group.prompt.tokens) - 1 : -1]
            values = self.critic.value_head(hidden)[:, 0][response.loss_mask]
        gamma, fixed, advantages = self.algo.gamma, [*values.tolist(), 0.0], [0.0]
        for at in reversed(range(len(rewards))):
            error = float(rewards[at] - penalty[at]) + gamma * fixed[at + 1] - fixed[at]
            advantages.insert(0, error + gamma * self.algo.gae_lambda * advantages[0])
        advantages = torch.tensor(advantages[:-1])
        self._errors.append(values - (advantages + values.detach()))
        return advantages


def _update(model, optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    return float(norm)


def _logprobs(model, group, response):
    values = reference.logprobs_of(model, group.prompt.tokens, response.tokens, TEMPERATURE)
    return values[response.loss_mask]


def _sampled(response, values):
    return torch.tensor(np.asarray(values, np.float32)[response.loss_mask])


def _stream(response, name, fill):
    if name not in response.streams:
        return _sampled(response, [fill] * len(response.tokens))
    return _sampled(response, np.frombuffer(response.streams[name], np.float32))
