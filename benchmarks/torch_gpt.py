"""The `gpt` workload in PyTorch, under `torch.compile` at several `activation_memory_budget`s.

It prints, as JSON, each one's temporaries and time over those at a budget of 1. Temporaries are the
most that PyTorch's allocator holds during both passes, less the gradients.
"""

import itertools
import json
import statistics
import time

import torch
import torch._functorch.config
from torch.nn import functional

LAYERS, WIDTH, HEADS, LENGTH, ROWS, VOCABULARY = 8, 256, 4, 256, 8, 512


def dense(inputs, outputs):
    return (torch.randn(inputs, outputs) / inputs**0.5).requires_grad_()


def normalize(x):
    x = x - x.mean(-1, keepdim=True)
    return x * torch.rsqrt((x**2).mean(-1, keepdim=True) + 1e-5)


def loss(weights, tokens):
    embed, head, *layers = weights
    x = embed[tokens[:, :-1]]
    for at in range(0, len(layers), 6):
        *qkv, out, up, down = layers[at : at + 6]
        h = normalize(x)
        q, k, v = ((h @ w).reshape(ROWS, LENGTH, HEADS, -1) for w in qkv)
        scores = torch.einsum("bthd,bshd->bhts", q, k) * (WIDTH // HEADS) ** -0.5
        scores = torch.where(torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(), scores, -1e9)
        x = x + torch.einsum("bhts,bshd->bthd", scores.softmax(-1), v).reshape(x.shape) @ out
        x = x + functional.gelu(normalize(x) @ up, approximate="tanh") @ down
    return functional.cross_entropy((normalize(x) @ head).flatten(0, 1), tokens[:, 1:].flatten())


def compiled_gradient(budget, weights, tokens):
    # A copy of the function, since compiled code is cached by function and not by this setting.
    compiled = torch.compile(type(loss)(loss.__code__.replace(), globals()), fullgraph=True)

    def gradient():
        with torch._functorch.config.patch(activation_memory_budget=budget):
            return torch.autograd.grad(compiled(weights, tokens), weights)

    gradient()
    return gradient


def temporaries(gradient):
    with torch.profiler.profile(profile_memory=True) as profile:
        results = gradient()
    events = (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]")
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes)) - sum(result.nbytes for result in results)


def seconds(gradient):
    start = time.perf_counter()
    gradient()
    return time.perf_counter() - start


if __name__ == "__main__":
    torch.manual_seed(0)
    block = [(WIDTH, WIDTH)] * 4 + [(WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
    shapes = [(VOCABULARY, WIDTH), (WIDTH, VOCABULARY), *block * LAYERS]
    args = [dense(*shape) for shape in shapes], torch.randint(VOCABULARY, (ROWS, LENGTH + 1))
    baseline, *others = (compiled_gradient(budget, *args) for budget in (1.0, 0.5, 0.25, 0.1))
    points = [
        (
            temporaries(other) / temporaries(baseline),
            statistics.median(seconds(other) / seconds(baseline) for _ in range(7)),
        )
        for other in others
    ]
    print(json.dumps(sorted(points)))
