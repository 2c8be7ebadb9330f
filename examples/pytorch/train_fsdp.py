"""Trains the digits of train.py with FSDP2, and takes a snapshot after every step.

    hvdrun --nproc-per-node 2 --max-restarts 10 train_fsdp.py

Kill a worker while it runs, and the job goes on from the last step. Stop the job, and the next run
goes on from the disk, with any number of ranks. Remove the folder `snapshots` to start afresh.
"""

from __future__ import annotations

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from train_ddp import load_data

from horovod.torch.checkpoint import SnapshotReader, SnapshotWriter


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a digit classifier with FSDP2.")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=120, help="over all ranks together")
    parser.add_argument("--lr", type=float, default=0.003)
    parser.add_argument("--snapshots", default="snapshots", help="a folder that all hosts share")
    return parser.parse_args()


def make_model(device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(width, 128), nn.ReLU()) for width in (64, 128)]
    model = nn.Sequential(*blocks, nn.Linear(128, 10)).to(device)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for unit in (*blocks, model):
        fully_shard(unit, mesh=mesh)
    return model


def main() -> None:
    options = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    training, held_out = load_data()
    model = make_model(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=options.lr)

    def state_at(step: int) -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    state = state_at(0)
    reader = SnapshotReader(options.snapshots)
    if reader.exists():
        dcp.load(state, storage_reader=reader)  # type: ignore[attr-defined]
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    print(f"process {os.getpid()} is rank {rank} of {size} from step {state['step']}")

    for step in range(state["step"] + 1, options.steps + 1):
        # The batch follows from the step alone, so a job that resumes sees the same data.
        order = torch.randperm(len(training), generator=torch.Generator().manual_seed(step))
        images, labels = training[order[: options.batch_size][rank::size]]
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        dcp.save(state_at(step), storage_writer=SnapshotWriter(options.snapshots))  # type: ignore[attr-defined]
        if rank == 0 and step % 20 == 0:
            print(f"step {step}: loss {loss.item():.4f}")

    # The weights are sharded, so all ranks take part in a forward pass.
    images, labels = (part.to(device) for part in held_out.tensors)
    with torch.no_grad():
        score = (model(images).argmax(1) == labels).float().mean()
    if rank == 0:
        print(f"held-out accuracy: {score:.2%} ({len(labels)} images, {size} ranks)")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
