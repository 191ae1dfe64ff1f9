"""The filters in PyTorch, with the values of benches/sampling/filter_list.rs.

Each takes bf16 logits, and gives what our filter of that name gives. A cut sorts only
as much as it needs, and keeps the ties at its end, which spares it work.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Filter = Callable[[Tensor], Tensor]


def from_floor(logits: Tensor, floor: Tensor) -> Tensor:
    return logits.masked_fill(logits < floor, -math.inf)


def from_probability(logits: Tensor, least: Callable[[Tensor], Tensor]) -> Tensor:
    """Keeps the tokens that reach a probability, which `least` takes from the softmax."""
    probabilities = logits.softmax(1)
    floor = least(probabilities).minimum(probabilities.amax(1, keepdim=True))
    return logits.masked_fill(probabilities < floor, -math.inf)


def last_in_nucleus(descending: Tensor) -> Tensor:
    within = descending.softmax(1).cumsum(1) < 0.95
    last = within.sum(1, keepdim=True).clamp(max=descending.shape[1] - 1)
    return descending.gather(1, last)


def min_p_floor(logits: Tensor) -> Tensor:
    return logits.amax(1, keepdim=True) + math.log(0.05)


def top_n_sigma(logits: Tensor) -> Tensor:
    deviation = logits.std(1, correction=0, keepdim=True)
    return from_floor(logits, logits.amax(1, keepdim=True) - deviation)


def eta_floor(probabilities: Tensor) -> Tensor:
    entropy = -probabilities.xlogy(probabilities).sum(1, keepdim=True)
    return (math.sqrt(0.0009) * (-entropy).exp()).clamp(max=0.0009)


def typical_p(logits: Tensor) -> Tensor:
    logprobs = logits.log_softmax(1)
    probabilities = logprobs.exp()
    distances = (logprobs - (probabilities * logprobs).sum(1, keepdim=True)).abs()
    ascending, ids = distances.sort()
    last = (probabilities.gather(1, ids).cumsum(1) < 0.95).sum(1, keepdim=True)
    furthest = ascending.gather(1, last.clamp(max=logits.shape[1] - 1))
    return logits.masked_fill(distances > furthest, -math.inf)


def tail_free(logits: Tensor) -> Tensor:
    descending = logits.sort(descending=True).values
    running = descending.softmax(1).diff(n=2).abs().cumsum(1)
    last = (running <= 0.95 * running[:, -1:]).sum(1, keepdim=True)
    return from_floor(logits, descending.gather(1, last))


def xtc(logits: Tensor) -> Tensor:
    leaders = logits.masked_fill(logits.softmax(1) < 0.1, math.inf)
    return logits.masked_fill(logits > leaders.amin(1, keepdim=True), -math.inf)


def repetition_penalty(logits: Tensor, history: Tensor, amount: float = 0.0) -> Tensor:
    """Changes `logits` in place. Each token of the history counts once."""
    seen = logits.gather(1, history)
    repeated = torch.where(seen > 0, seen / 1.1, seen * 1.1)
    return logits.scatter_(1, history, repeated - amount)


def chat(logits: Tensor, history: Tensor) -> Tensor:
    logits = repetition_penalty(logits, history, 0.2) / 0.8
    leading = logits.topk(40).values
    return from_floor(logits, last_in_nucleus(leading).maximum(min_p_floor(leading)))


def draw(logits: Tensor) -> Tensor:
    return (logits.softmax(1) / torch.empty_like(logits).exponential_()).argmax(1)


def filters(history: Tensor) -> dict[str, Filter]:
    """The filters by name, for rows with this `[rows, length]` history."""
    epsilon = torch.tensor(0.0003, device=history.device)
    on_f32: dict[str, Filter] = {
        "temperature 0.8": lambda z: z.div_(0.8),
        "greedy": lambda z: from_floor(z, z.amax(1, keepdim=True)),
        "min_p 0.05": lambda z: from_floor(z, min_p_floor(z)),
        "top_k 40": lambda z: from_floor(z, z.topk(40).values[:, -1:]),
        "top_p 0.95": lambda z: from_floor(
            z, last_in_nucleus(z.sort(descending=True).values)
        ),
        "top_a 0.2": lambda z: from_probability(
            z, lambda p: 0.2 * p.amax(1, keepdim=True).square()
        ),
        "top_n_sigma 1": top_n_sigma,
        "eta_cutoff 0.0009": lambda z: from_probability(z, eta_floor),
        "epsilon_cutoff 0.0003": lambda z: from_probability(z, lambda _: epsilon),
        "typical_p 0.95": typical_p,
        "tail_free 0.95": tail_free,
        "xtc 0.1": xtc,
        "chat, as a chain": lambda z: chat(z, history),
        "chat, from its request": lambda z: chat(z, history),
        "repetition_penalty_from_ids": lambda z: repetition_penalty(z, history),
        "draw": draw,
    }

    def widened(function: Filter) -> Filter:
        return lambda logits: function(logits.float())

    # These need no f32 copy of the logits.
    on_bf16: dict[str, Filter] = {
        "probabilities": lambda z: z.softmax(1, dtype=torch.float32),
        "first_ranks 20": lambda z: z.topk(20).indices,
        "logprobs": lambda z: z.log_softmax(1, dtype=torch.float32).gather(
            1, history[:, :1]
        ),
    }
    return {name: widened(function) for name, function in on_f32.items()} | on_bf16
