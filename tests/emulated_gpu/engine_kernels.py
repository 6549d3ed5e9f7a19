"""Transformer Engine's kernels, in torch. Arguments are in the order of its C++ bindings."""

import functools

import torch

from tests.emulated_gpu import memory

FLOATS = {2: torch.float32, 3: torch.float16, 4: torch.bfloat16}
COMPILED = {
    "get_cudnn_version": lambda: 92600,
    "get_cublasLt_version": lambda: 130200,
    "get_num_cublas_streams": lambda: 1,
}
PERMUTATION = {}


def kernel(table):
    def register(function):
        @functools.wraps(function)
        def launch(*args, **kwargs):
            before = memory.waits.copy()
            result = function(*args, **kwargs)
            memory.waits.clear()
            memory.waits.update(before)  # a real kernel does all this without the host
            return result

        table[function.__name__] = launch
        return function

    return register


def product(first, turns_first, second, turns_second):
    """cuBLAS is column-major, so the second matrix comes first."""
    first, second = first.flatten(0, -2).float(), second.float()
    left = second.flatten(0, -2).T if turns_second else second
    return left @ (first.T if turns_first else first)


def store(place, values, accumulates):
    return (place.add_ if accumulates else place.copy_)(values.view(place.shape))


@kernel(COMPILED)
def generic_gemm(first, turns_first, second, turns_second, out, _, dtype, bias, *rest, **options):
    is_backward, accumulates = rest[3], rest[6]
    result, bias_grad = product(first, turns_first, second, turns_second), None
    if bias is not None and is_backward:
        bias_grad = second.flatten(0, -2).float().sum(0).to(second.dtype)
    elif bias is not None:
        result += bias
    if out is None:
        return result.to(first.dtype if dtype is None else FLOATS[dtype]), bias_grad, None, None
    return store(out, result, accumulates), bias_grad, None, None


@kernel(COMPILED)
def te_general_grouped_gemm(firsts, turns_first, seconds, turns_second, outs, _, sizes, *rest):
    bias, is_one_tensor, accumulates = rest[0], rest[2], rest[7]
    places = outs[0].split(sizes) if is_one_tensor else outs
    for first, second, place in zip(firsts, seconds, places, strict=True):
        store(place, product(first, turns_first, second, turns_second), accumulates)
    return bias


@kernel(COMPILED)
def rmsnorm_fwd(hidden, weight, epsilon, _, __, dtype, ___, is_offset):
    weight = weight.float() + 1 if is_offset else weight
    scale = (hidden.float().square().mean(-1) + epsilon).rsqrt()
    return (hidden * scale[..., None] * weight).to(FLOATS[dtype]), None, scale


@kernel(COMPILED)
def rmsnorm_bwd(gradient, hidden, scale, weight, _, is_offset):
    gradient, normed = gradient.view(hidden.shape).float(), hidden * scale[..., None]
    weighted = gradient * (weight.float() + 1 if is_offset else weight)
    by_hidden = (weighted - normed * (weighted * normed).mean(-1, keepdim=True)) * scale[..., None]
    return by_hidden.to(hidden.dtype), (gradient * normed).flatten(0, -2).sum(0).to(weight.dtype)


@kernel(COMPILED)
def fused_rope_forward(heads, angles, starts, form, interleaved, lengths, ranks, rank):
    """Only for [sequence, batch, head, size], in which a token's angles are at its own index."""
    assert form.name == "NVTE_SBHD" and starts is None and lengths is None and not interleaved
    assert ranks == 1 and angles.dtype == torch.float32 and angles.shape[1:3] == (1, 1)
    heads, rest = heads.tensor_split([angles.shape[-1]], dim=-1)  # The rest is not rotated.
    first, second = heads.float().chunk(2, dim=-1)
    turned = torch.cat([-second, first], dim=-1)
    return torch.cat([(heads * angles.cos() + turned * angles.sin()).to(heads.dtype), rest], dim=-1)


@kernel(COMPILED)
def fused_rope_backward(gradient, angles, *rest):
    return fused_rope_forward(gradient, -angles, *rest)


@kernel(COMPILED)
def multi_tensor_l2norm(_, __, lists, ___):
    return sum(tensor.float().square().sum() for tensor in lists[0]).sqrt()[None], None


@kernel(COMPILED)
def multi_tensor_adam(_, __, lists, lr, beta1, beta2, epsilon, step, ___, ____, decay):
    for gradient, weight, mean, square in zip(*lists, strict=True):
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient * gradient, 1 - beta2)
        move = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + epsilon)
        weight.sub_(lr * (move + decay * weight))


@kernel(PERMUTATION)
def make_row_id_map(chosen, *sizes):
    """Only these kernels read the map, so here it is just which experts each token goes to."""
    return chosen.int().clone()


@kernel(PERMUTATION)
def permute_with_mask_map(hidden, chosen, weights, *rest):
    experts, tokens = chosen.T.nonzero().T
    return hidden[tokens], None, None if weights is None else weights[tokens, experts]


@kernel(PERMUTATION)
def unpermute_with_mask_map(rows, chosen, merging_weights, row_weights, *rest):
    assert merging_weights is None
    experts, tokens = chosen.T.nonzero().T
    hidden = rows.new_zeros(len(chosen), rows.shape[1], dtype=torch.float32)
    weights = None
    if row_weights is not None:
        weights = row_weights.new_zeros(chosen.shape).index_put_((tokens, experts), row_weights)
    return hidden.index_add_(0, tokens, rows.float()).to(rows.dtype), weights


@kernel(PERMUTATION)
def make_chunk_sort_map(sizes, order, count, _):
    chunks = torch.arange(count, device=sizes.device).split(sizes.tolist())
    return torch.cat([chunks[number] for number in order.tolist()])


@kernel(PERMUTATION)
def sort_chunks_by_map(rows, sources, weights, *sizes, is_forward):
    order = sources if is_forward else sources.argsort()
    return rows[order], None if weights is None else weights[order]
