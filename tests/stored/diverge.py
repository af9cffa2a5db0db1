"""The program from which each release since 0.3.0 wrote its fault file of a NaN.

saferepr run --nan --save VERSION-nan.fault diverge.py
"""

import torch

POINTS = torch.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0], [0.0, 0.0]])

model = torch.nn.Linear(2, 2, bias=False)
optimizer = torch.optim.Adam(model.parameters())
for step, batch in enumerate(torch.utils.data.DataLoader(POINTS, batch_size=2)):
    optimizer.zero_grad()
    loss = model(batch).square().sum(1).sqrt().mean()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
