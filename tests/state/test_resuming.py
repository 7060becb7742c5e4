"""A run that is saved, and resumed in a new process, goes on as if it had not stopped."""

from tests.support.processes import python

RUN = """
import argparse, hashlib, pathlib, random
import numpy as np, torch, torchcask
from torch import nn

step, path, seed = sys.argv[1], pathlib.Path(sys.argv[2]), int(sys.argv[3])
random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, amsgrad=True)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=1)
scaler = torch.amp.GradScaler("cpu", growth_interval=3)
parts = {"model": model, "optimizer": optimizer, "plateau": plateau, "scaler": scaler}

def train(steps):
    for _ in range(steps):
        x = torch.from_numpy(np.random.randn(15, 8)).float() + random.gauss(0, 1)
        with torch.autocast("cpu", torch.bfloat16):
            loss = (model(x) - x.sum(1, keepdim=True) - torch.randn(15, 1)).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        plateau.step(loss.item())

if step == "resume":
    state = torchcask.load_state(path)
    assert state["args"] == argparse.Namespace(out=path)
    for name, part in parts.items():
        part.load_state_dict(state[name])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
else:
    train(11)
    state = {name: part.state_dict() for name, part in parts.items()}
    state.update(python=random.getstate(), numpy=np.random.get_state(), torch=torch.get_rng_state())
    torchcask.save_state(state | {"args": argparse.Namespace(out=path)}, path)
train(12)
assert optimizer.param_groups[0]["lr"] < 0.05 and scaler.get_scale() != 2**16
data = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
print(hashlib.sha256(data).hexdigest(), plateau.state_dict(), scaler.state_dict())
print(random.random(), np.random.rand(), torch.rand(()).item())
"""


def test_a_run_resumes_bit_for_bit(path):
    straight = python(RUN, "start", path, 1)
    assert python(RUN, "resume", path, 2) == straight
