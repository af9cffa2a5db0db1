"""No code of the user's runs that stock would not run, however near a watched call it lies."""

import collections
import threading
import types

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, Subset

calls = collections.Counter()


def spy(name, base):
    def method(self, *args):
        calls[name] += 1
        return getattr(base, name)(self, *args)

    return method


def spying(base, names, metaclass=type, **more):
    return metaclass(
        base.__name__, (base,), {name: spy(name, base) for name in names.split()} | more
    )


def lying(name, value):
    return property(lambda self: calls.update([name]) or value)


ALWAYS = "__getattribute__ __eq__ __hash__"
Meta = spying(type, ALWAYS)
Point = spying(collections.namedtuple("Point", "x"), f"{ALWAYS} __len__ __iter__ __getitem__", Meta)
Table = spying(collections.UserDict, "__getattribute__ __len__", __dict__=lying("__dict__", {}))
Proxy = spying(object, ALWAYS, Meta, __class__=lying("__class__", torch.Tensor))
Odd = spying(torch.Tensor, "stride is_conj", type(torch.Tensor), shape=lying("shape", (1,)))
Optimizer = spying(torch.optim.Adam, ALWAYS)
Indices = spying(list, "__getitem__ __iter__")
Names = spying(collections.UserDict, "__getitem__ __contains__")
Worker = spying(threading.Thread, "__eq__ __hash__")


class Counting(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        calls[str(function)] += 1
        return function(*args, **kwargs or {})


class Listing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        calls[function.__name__] += 1
        return function(*args, **kwargs or {})


def train(point, table, proxy, odd, module):
    model = torch.nn.Embedding(4, 2).cuda()
    optimizer = Optimizer([{"params": model.parameters(), "proxy": proxy}])
    optimizer.proxy = proxy
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    schedule.proxy = proxy
    with Counting(), Listing():
        for batch in DataLoader(Subset(range(4), Indices([0, 1, 2, 3])), 2):
            model(batch.cuda()).sum().backward()
            optimizer.step(), schedule.step()


ids = torch.tensor([0]).cuda()
train(Point(1), Table(a=1), Proxy(), ids.as_subclass(Odd), spying(types.ModuleType, ALWAYS)("lazy"))
exec(compile("ids[ids]", "snippet.py", "exec"), {}, Names(ids=ids))
(worker := Worker(target=lambda: ids[ids])).start()
worker.join()
print(*sorted(calls.items()), "done", sep="\n")
