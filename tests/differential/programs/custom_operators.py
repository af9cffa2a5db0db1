"""Custom operators, defined after CUDA has started, in all the ways in which torch uses them."""

import pickle
import sys
import traceback
import warnings

import torch
from torch.utils.data import DataLoader

x = torch.ones(3).cuda()


@torch.library.custom_op("mine::scale", mutates_args=())
def scale(keys: torch.Tensor, *, function: float = 2.0, operator: int = 0) -> torch.Tensor:
    if operator:
        raise ValueError("no operator")
    return keys * function


scale.register_fake(lambda keys, **_: torch.empty_like(keys))
scale.register_autograd(lambda context, gradient: gradient * 2)


class Net(torch.nn.Module):
    def forward(self, x):
        return scale(x, function=3.0) + torch.ops.mine.scale(keys=x)


print(Net()(x), Net()(x.cpu()), Net()(x.to("meta")))
print(torch.compile(Net(), backend="aot_eager", fullgraph=True)(x))
print((exported := torch.export.export(Net(), (x,))).graph, exported.module()(x))
print(torch.library.opcheck(scale, (x.clone().requires_grad_(),)))
print(torch.jit.trace(lambda x: torch.ops.mine.scale(x), x)(x))
print(torch.ops.mine.scale.default.__module__, sorted(vars(torch.ops.mine.scale.default)))
print(
    torch._C._dispatch_dump("mine::scale").count("\n"),
    pickle.dumps(torch._dynamo.utils.counters["stats"]),
)
for call in (
    lambda: scale(x, operator=1),
    lambda: torch.ops.mine.scale(),
    lambda: torch.ops.aten.mm(x, x),
):
    try:
        call()
    except (ValueError, RuntimeError) as error:
        names = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        print(str(error)[:200], names if sys.version_info >= (3, 11) else "")
for schema in ("(Tensor a) -> Tensor", "(Tensor[] b, int n=1) -> Tensor"):
    with torch.library._scoped_library("again", "FRAGMENT") as library:
        library.define(f"first{schema}")
        library.impl("first", lambda values, n=1: values[0] + n, "CUDA")
        print(torch.ops.again.first([x] if "[]" in schema else x))
with torch.library._scoped_library("noisy", "FRAGMENT") as library:
    library.define("warn(Tensor a) -> Tensor")
    library.impl("warn", lambda a: warnings.warn("old", stacklevel=3) or a + 1, "CUDA")
    torch.ops.noisy.warn(x)


@torch.compile(backend="eager")
def epoch():
    return [x[batch.cuda()] for batch in DataLoader([0, 1], collate_fn=torch.tensor)]


print(epoch(), torch._dynamo.utils.counters["frames"])
print("done")
