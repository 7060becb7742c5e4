"""Loads a bfloat16 model as float32, trains it without its source, and saves it again."""

import io

import torch
from torch import nn

import torchcask

torch.manual_seed(0)
x = torch.randn(64, 4)
target = x.sum(1, keepdim=True)
original = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1)).bfloat16()
torchcask.save(torch.export.export(original, (x.bfloat16(),)), shipped := io.BytesIO())

shipped.seek(0)
model = torchcask.load(shipped, dtype=torch.float32).train()
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
print(f"loss before: {nn.functional.mse_loss(model(x), target).item():.3f}")
for _ in range(200):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), target).backward()
    optimizer.step()
torchcask.save(model.eval(), tuned := io.BytesIO())

tuned.seek(0)
print(f"loss after: {nn.functional.mse_loss(torchcask.load(tuned)(x), target).item():.3f}")
