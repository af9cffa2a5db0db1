"""Nothing of a finished trial outlives it: no object, class, closure, code or globals."""

import collections
import gc
import sys
import types
import weakref

import numpy as np
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

watched = {}
ids = torch.tensor([1, 0]).cuda()


def watch(**objects):
    watched.update({name: weakref.ref(value) for name, value in objects.items()})


class Trial:
    def __init__(self):
        self.model, self.warmup = torch.nn.Embedding(4, 256).cuda(), 2
        self.optimizer = optimizer = torch.optim.Adam(
            [{"params": self.model.parameters(), "of": self}]
        )
        parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.LambdaLR(optimizer, self.factor)]
        self.schedule = lr_scheduler.SequentialLR(optimizer, parts, [2])
        watch(
            trial=self, model=self.model, optimizer=optimizer, schedule=self.schedule, part=parts[0]
        )

    def factor(self, step):
        return min(1, step / self.warmup)

    def fit(self):
        class Batch(collections.namedtuple("Batch", "ids")):
            def owner(_):
                return self

        class Options(dict):
            pass

        class Records(list):
            pass

        def collate(records):
            return Batch(torch.tensor(records))

        options, records = Options(rate=1), Records([0, 1, 2, 3])
        for batch in DataLoader(records, 1, collate_fn=collate):
            self.model(batch.ids.cuda()).sum().backward()
            self.optimizer.step(), self.schedule.step()
        watch(tuple_class=Batch, dict_class=type(options), records=records, collate=collate)


def plug_in():
    module = sys.modules["plugin"] = types.ModuleType("plugin")
    module.ids, module.kept = ids, (kept := Trial.__new__(Trial))
    code = compile("def look():\n    return ids[ids]\nlook()", __name__ + "_plugin.py", "exec")
    exec(code, vars(module))
    watch(module=module, its_global=kept, code=code, inner_code=module.look.__code__)
    del sys.modules["plugin"]


def change_in_place():
    array, left, right = np.zeros(2), torch.ones(2), torch.zeros(2)
    ids[ids]
    array.resize(3)
    torch.utils.swap_tensors(left, right)
    print(array.shape, left.tolist())


before = torch.cuda.memory_allocated()
Trial().fit()
plug_in()
gc.collect()
print("alive:", [name for name, reference in watched.items() if reference() is not None])
print("bytes kept:", torch.cuda.memory_allocated() - before)
change_in_place()
print("done")
