"""Plain transformers + AdamW, one sequence at a time: what the learner has to equal."""

import torch
from transformers import AutoModelForCausalLM


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def as_in_files(tensors):
    """transformers holds a layer's experts in two tensors, and its files have three for each."""
    result = {}
    for name, tensor in tensors:
        prefix, _, fused = name.rpartition(".")
        parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.get(fused)
        if parts is None:
            result[name] = tensor.detach().clone()
            continue
        for number, expert in enumerate(tensor.detach().clone()):
            for part, piece in zip(parts, expert.chunk(len(parts)), strict=True):
                result[f"{prefix}.{number}.{part}.weight"] = piece
    return result


def weights_of(model):
    return as_in_files(model.named_parameters())


def logprobs_of(model, prompt, tokens, temperature=1.0):
    ids = torch.tensor([[*prompt, *tokens]])
    logits = model(ids).logits[0, len(prompt) - 1 : -1] / temperature
    return logits.log_softmax(-1)[range(len(tokens)), list(tokens)]


def adamw(model, lr=1e-3, betas=(0.9, 0.999), weight_decay=0.0, eps=1e-8):
    matrices = [p for p in model.parameters() if p.ndim > 1]
    vectors = [p for p in model.parameters() if p.ndim == 1]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=lr, betas=betas, weight_decay=weight_decay, eps=eps)


def train_step(model, optimizer, samples, temperature=1.0, cap=2.0, max_norm=1.0):
    """Samples are rows as in samples/. Returns log-probabilities, the gradient and its norm."""
    optimizer.zero_grad()
    masks = [torch.tensor(s.get("loss_mask", [True] * len(s["tokens"]))) for s in samples]
    count = sum(int(mask.sum()) for mask in masks)
    all_logprobs = []
    for sample, mask in zip(samples, masks, strict=True):
        logprobs = logprobs_of(model, sample["prompt_tokens"], sample["tokens"], temperature)
        ratio = (logprobs.detach() - torch.tensor(sample["logprobs"])).exp().clamp(max=cap)
        (-(ratio * sample["advantage"] * logprobs)[mask].sum() / count).backward()
        all_logprobs.append(logprobs.detach())
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    gradients = as_in_files((n, p.grad) for n, p in model.named_parameters() if p.requires_grad)
    optimizer.step()
    return all_logprobs, gradients, float(norm)


def replay(folder, samples, temperature=1.0, **options):
    """Train on a run's samples. Returns the model, and each step's gradient norm."""
    model = load(folder)
    optimizer = adamw(model, **options)
    norms = []
    for step in sorted({sample["step"] for sample in samples}):
        batch = [sample for sample in samples if sample["step"] == step]
        norms.append(train_step(model, optimizer, batch, temperature)[2])
    return model, norms


def largest_difference(first, second):
    first, second = dict(first), dict(second)
    assert first.keys() == second.keys()
    return max(float((first[name] - second[name]).abs().max().detach()) for name in first)
