"""Scripts as people write them for torchrun, which know nothing of hvdrun. The argument names one.

Each rank has its own rows, so ranks that trained alone would end with other weights. Every rank
prints its rank, the size, and its weights.
"""

import gc
import json
import os
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    f"{subject} {verdict}"
    for subject in ("the film", "this book", "our lunch", "that song")
    for verdict in ("was wonderful", "was dreadful", "made my day", "bored me")
]


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def make_rows():
    inputs = torch.randn(32, 4, generator=torch.Generator().manual_seed(1))
    return TensorDataset(inputs, inputs.sum(1, keepdim=True))


def own_batches():
    rows = make_rows()
    return DataLoader(rows, batch_size=4, sampler=DistributedSampler(rows))


def loss_of(model, batch):
    return torch.nn.functional.mse_loss(model(batch[0]), batch[1])


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in own_batches():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()


def ddp():
    dist.init_process_group("gloo")
    model = make_model()
    train(torch.nn.parallel.DistributedDataParallel(model))
    return model[0].weight


def fsdp2():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
    model = fully_shard(make_model(), mesh=mesh)
    train(model)
    return model[0].weight.full_tensor()


def lightning():
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = make_model()

        def training_step(self, batch):
            return loss_of(self.layers, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    model = Regression()
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        num_nodes=2,
        devices=int(sys.argv[2]),
        max_epochs=1,
        barebones=True,
    )
    trainer.fit(model, DataLoader(make_rows(), batch_size=4))
    return model.layers[0].weight


def load_classifier():
    import transformers

    transformers.set_seed(0)
    tokens = transformers.AutoTokenizer.from_pretrained(PRETRAINED)(
        SENTENCES, padding=True, return_tensors="pt"
    )
    rows = [
        {**{key: values[n] for key, values in tokens.items()}, "labels": n % 2}
        for n in range(len(SENTENCES))
    ]
    return transformers.AutoModelForSequenceClassification.from_pretrained(PRETRAINED), rows


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, rows = load_classifier()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    prepared, optimizer, batches = accelerator.prepare(
        model, optimizer, DataLoader(rows, batch_size=2)
    )
    for batch in batches:
        optimizer.zero_grad()
        accelerator.backward(prepared(**batch).loss)
        optimizer.step()
    return model.classifier.weight


def trainer():
    import transformers

    model, rows = load_classifier()
    arguments = transformers.TrainingArguments(
        "output", use_cpu=True, per_device_train_batch_size=2, num_train_epochs=1,
        learning_rate=1e-3, report_to=[], disable_tqdm=True, save_strategy="no",
    )  # fmt: skip
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    return model.classifier.weight


def deepspeed():
    import deepspeed

    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 1},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for batch in own_batches():
        engine.backward(loss_of(engine, batch))
        engine.step()
    return model[0].weight


if __name__ == "__main__":
    weights = globals()[sys.argv[1]]().flatten().tolist()[:32]
    sys.stdout.write(f"result {json.dumps([dist.get_rank(), dist.get_world_size(), weights])}\n")
    backend = dist.group.WORLD._get_backend(torch.device("cpu")).name()
    sys.stdout.write(f"back end {backend}\n")
    dist.barrier()
    # Under torchrun, a Gloo group that lives until Python's finalisation may hang it.
    gc.collect()
    dist.destroy_process_group()
