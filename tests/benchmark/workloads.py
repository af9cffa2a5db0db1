"""The kinds of work. Each function builds its model and returns one step.

The rig computes on the CPU, so there the models keep their depth and lose their width.
"""

import os

import torch
import torch.nn.functional as F
from torch import nn

ON_RIG = "CUDARIG_KERNELS" in os.environ


def training(model, loss_of):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step():
        optimizer.zero_grad()
        loss_of().backward()
        optimizer.step()

    return step


def gpt2(rows, tokens):
    from transformers import GPT2Config, GPT2LMHeadModel

    narrow = {"n_embd": 12, "n_head": 1, "vocab_size": 64} if ON_RIG else {}
    model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **narrow)).cuda()
    ids = torch.randint(0, 64, (rows, min(tokens, 128) if ON_RIG else tokens)).cuda()
    return training(model, lambda: model(ids, labels=ids).loss)


def compiled_gpt2():
    """On the rig it is tiny, since Python executes each of its kernels."""
    from transformers import GPT2Config, GPT2LMHeadModel

    if ON_RIG:
        from torch._inductor.runtime.benchmarking import benchmarker

        type(benchmarker).benchmark_gpu = lambda self, call, *_, **__: (call(), 1.0)[1]
    tiny = {"n_embd": 16, "n_head": 2, "vocab_size": 50, "n_layer": 1} if ON_RIG else {}
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = GPT2Config(bos_token_id=0, eos_token_id=0, use_cache=False, **tiny, **no_dropout)
    model = torch.compile(GPT2LMHeadModel(config).cuda())
    ids = torch.randint(0, 50, (2, 8) if ON_RIG else (1, 64)).cuda()
    return training(model, lambda: model(ids, labels=ids).loss)


def resnet50():
    from transformers import ResNetConfig, ResNetForImageClassification

    narrow = {"embedding_size": 4, "hidden_sizes": [8, 8, 8, 8]} if ON_RIG else {}
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000, **narrow)).cuda()
    side = 32 if ON_RIG else 224
    images, labels = torch.randn(64, 3, side, side).cuda(), torch.randint(0, 1000, (64,)).cuda()
    return training(model, lambda: F.cross_entropy(model(images).logits, labels))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    width = 16 if ON_RIG else 1024
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": 32 * width}
    config = LlamaConfig(num_hidden_layers=12, num_attention_heads=8, eos_token_id=None, **sizes)
    model, prompt = LlamaForCausalLM(config).cuda().eval(), torch.randint(0, 64, (1, 8)).cuda()
    return lambda: model.generate(prompt, max_new_tokens=4, do_sample=True, pad_token_id=0)


class MessagePassing(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x, edge_index):
        source, target = edge_index
        messages = self.linear(x).index_select(0, source) - x[target]
        spread = target[:, None].expand_as(messages)
        return torch.zeros_like(x).scatter_add_(0, spread, messages).tanh()


class SumOfNeighbours(MessagePassing):
    def forward(self, x, edge_index):
        source, target = edge_index
        return torch.zeros_like(x).index_add_(0, target, self.linear(x)[source]).relu()


def pyg_layer(width):
    from torch_geometric.nn import GCNConv

    return GCNConv(width, width)


def graph_network(layer_of):
    nodes, edges, width = (64, 256, 8) if ON_RIG else (2708, 10556, 64)
    layers = nn.ModuleList(layer_of(width) for _ in range(4)).cuda()
    features, labels = torch.randn(nodes, width).cuda(), torch.randint(0, width, (nodes,)).cuda()
    edge_index = torch.randint(0, nodes, (2, edges)).cuda()

    def loss_of():
        x = features
        for layer in layers:
            x = layer(x, edge_index)
        return F.cross_entropy(x, labels)

    return training(layers, loss_of)


WORKLOADS = {
    "GPT-2 training, 8 x 1024": lambda: gpt2(8, 1024),
    "ResNet-50 training, 64 images": resnet50,
    "GPT-2 training, 1 x 64": lambda: gpt2(1, 64),
    "GPT-2 training, compiled": compiled_gpt2,
    "Llama decoding, 4 tokens": llama,
    "A small graph network, in PyG": lambda: graph_network(pyg_layer),
    "A small graph network, by hand": lambda: graph_network(MessagePassing),
    "A small graph network, by index_add_": lambda: graph_network(SumOfNeighbours),
}
PACKAGES = {
    name: "torch_geometric" if "PyG" in name else "transformers"
    for name in WORKLOADS
    if "PyG" in name or "graph" not in name
}
