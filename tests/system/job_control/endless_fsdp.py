"""As endless_training.py, but with FSDP2 and a snapshot after every step.

Usage: endless_fsdp.py FOLDER
"""

import os
import sys
import time
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from endless_training import SIZE, batch_of
from torch.distributed.fsdp import fully_shard

from horovod.torch.checkpoint import SnapshotReader, SnapshotWriter

folder = Path(sys.argv[1])
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
model = torch.nn.Linear(1, SIZE, bias=False, dtype=torch.float64)
torch.nn.init.zeros_(model.weight)
fully_shard(model)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
state = {"model": model.state_dict(), "step": 0}
if (reader := SnapshotReader(folder / "snapshots")).exists():
    dcp.load(state, storage_reader=reader)
while dist.all_reduce(enough := torch.tensor(int((folder / "enough").exists()))) or not enough:
    # The mean of these gradients is a whole number, so the weights are exactly the batches' sum.
    batch = torch.from_numpy(batch_of(state["step"])[rank] * -size)
    optimizer.zero_grad()
    (model(torch.ones(1, dtype=torch.float64)) * batch).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "step": state["step"] + 1}
    dcp.save(state, storage_writer=SnapshotWriter(folder / "snapshots"))
    checksum = zlib.crc32(model.weight.full_tensor().detach().numpy())
    print(f"line {os.getpid()} 0 step {state['step']} {checksum}", flush=True)
    (folder / f"alive.{size}.{rank}.{os.getpid()}").touch()
    time.sleep(0.05)
dist.destroy_process_group()
