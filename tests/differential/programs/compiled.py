"""Inductor's graphs, with their cache, and with outputs of a CUDA graph that have gone stale."""

import torch
from torch._inductor.runtime.benchmarking import benchmarker

type(benchmarker).benchmark_gpu = lambda self, call, *_, **__: (call(), 1.0)[1]  # The rig is slow.
torch._functorch.config.bundled_autograd_cache = True

model = torch.compile(lambda weights, ids: weights[ids] * 2, mode="reduce-overhead")
weights, ids = torch.ones(4, 4).cuda().requires_grad_(), torch.tensor([1, 2]).cuda()


def train():
    for step in range(4):
        weights.grad = None
        out = model(weights, ids)
        loss = torch.nn.functional.cross_entropy(out, ids)
        last = out[:, -1]
        loss.backward()
        print(step, loss.item(), last.tolist())


train()
counters = torch._dynamo.utils.counters["aot_autograd"]
print("in the cache:", counters["autograd_cache_saved"] + counters["autograd_cache_hit"])
print("done")
