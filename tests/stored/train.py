"""The program from which each release wrote its two files here, on the rig.

saferepr run --save VERSION.fault --checkpoint VERSION.pt train.py  # 0.2.0 is commit c86da0d
"""

import collections
import threading

import torch
from torch import nn

Batch = collections.namedtuple("Batch", "ids extras")
RECORDS = [Batch(n, {"weight": 0.5}) for n in (0, 1, 2, 3, 1, 9)]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lock = nn.Embedding(4, 3), threading.Lock()

    def forward(self, batch):
        return (self.embed(batch.ids) * batch.extras["weight"][:, None]).square().mean()


def set_up(device):
    torch.manual_seed(0)
    model = Model().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)


def train(model, optimizer, scheduler, records):
    device = model.embed.weight.device
    for step, (ids, extras) in enumerate(torch.utils.data.DataLoader(records, batch_size=2)):
        loss = model(Batch(ids.to(device), {"weight": extras["weight"].to(device)}))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        print(step, loss.item())


if __name__ == "__main__":
    model, optimizer, scheduler = set_up("cuda")
    train(model, optimizer, scheduler, RECORDS)
