"""What each of TorchEstimator's workers runs."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib.util
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor, nn

import horovod.torch as hvd
from horovod.spark.common._batches import endless
from horovod.spark.common._job import Job, Worker, gpu_index
from horovod.spark.torch import _codec
from horovod.spark.torch._tensors import Inputs, as_list, reshaped, tensor
from horovod.spark.torch.datamodule import PetastormDataModule


def train(job: Job) -> bytes | None:
    hvd.init()
    worker = Worker(job, hvd.rank(), hvd.size())
    trainer = _Trainer(worker, _codec.unpack(job.objects))
    with contextlib.ExitStack() as stack:
        data = stack.enter_context(worker.data_module(PetastormDataModule))
        folder = stack.enter_context(worker.output_folder())
        board = _tensorboard(folder / job.store.logs_subdir, stack) if worker.saves else None
        batches = endless(data.train_data, "the data module's train_data()")
        for epoch in worker.epochs:
            for set_seed in (random.seed, np.random.seed, torch.manual_seed):
                set_seed(worker.seed())
            results: dict[str, Any] = {"epoch": epoch, "train": trainer.train_epoch(batches)}
            if job.validation is not None:
                results["validation"] = trainer.validate(data.val_data())
            worker.finish_epoch(results)
            _report(worker, results, board)
            if worker.saves and epoch != worker.epochs[-1]:
                worker.save(folder, trainer.checkpoint())
        worker.progress.finished = True
        if worker.saves:
            worker.save(folder, trainer.checkpoint())
    if worker.rank != 0:
        return None
    trainer.plain_optimizer.load_state_dict(trainer.optimizer_state())
    trainer.plain_optimizer.zero_grad()
    trained = {"model": trainer.model.eval(), "optimizer": trainer.plain_optimizer}
    return _codec.pack({**trained, "history": worker.progress.history})


def _tensorboard(folder: Path, stack: contextlib.ExitStack) -> Any:
    if importlib.util.find_spec("tensorboard") is None:
        return None
    module = importlib.import_module("torch.utils.tensorboard")
    return stack.enter_context(module.SummaryWriter(str(folder)))


def _report(worker: Worker, results: dict[str, Any], board: Any) -> None:
    figures = {}
    for phase in ("train", "validation"):
        if phase in results:
            for group in [{"loss": results[phase]["loss"]}, *results[phase]["all_metrics"]]:
                figures.update({f"{phase}/{name}": value for name, value in group.items()})
    if worker.rank == 0 and worker.options["verbose"]:
        text = ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
        print(f"Epoch {results['epoch'] + 1}/{worker.options['epochs']}: {text}", flush=True)
    if board is not None:
        for name, value in figures.items():
            board.add_scalar(name, value, results["epoch"])
        board.flush()


def _unreduced(loss: Any) -> Callable[[Tensor, Tensor], Tensor]:
    if isinstance(loss, nn.Module) and hasattr(loss, "reduction"):
        clone: Any = copy.copy(loss)
        clone.reduction = "none"
        return clone  # type: ignore[no-any-return]
    return functools.partial(loss, reduction="none")


class _Means:
    """The loss and the metrics over all rows of all ranks, for one collective at the end."""

    def __init__(self, metrics: list[list[Any]], labels: list[str]) -> None:
        self._metrics, self._labels = metrics, labels
        self._sums: list[Any] = [0.0] * (1 + len(metrics) * len(labels))
        self._rows = 0

    def add(self, loss: Any, outputs: list[Tensor], labels: list[Tensor]) -> None:
        rows = len(labels[0])
        with torch.no_grad():
            values = [loss]
            for group in self._metrics:
                values += [f(out.detach(), label) for f, out, label in zip(group, outputs, labels)]
            # They stay tensors, so that a GPU is not waited for at each step.
            for i, value in enumerate(values):
                self._sums[i] += torch.as_tensor(value).detach().double().mean() * rows
        self._rows += rows

    def result(self, name: str) -> dict[str, Any]:
        local = torch.tensor([self._rows, *map(float, self._sums)], dtype=torch.float64)
        rows, *sums = hvd.allreduce(local, name=f"estimator.{name}", op=hvd.Sum).tolist()
        if not rows:
            raise ValueError(f"no rank got any rows for {name}")
        means = (total / rows for total in sums)
        return {
            "loss": next(means),
            "all_metrics": [
                {f"group_{number}_{label}": next(means) for label in self._labels}
                for number in range(len(self._metrics))
            ],
        }


class _Trainer:
    def __init__(self, worker: Worker, objects: dict[str, Any]) -> None:
        self._worker, self._options = worker, worker.options
        options, self._device = worker.options, torch.device("cpu")
        if options["use_gpu"] and torch.cuda.is_available():
            self._device = torch.device("cuda", gpu_index(hvd.local_rank()))
            torch.cuda.set_device(self._device)
        self.model = objects["model"].to(self._device)
        self._inputs = Inputs(
            self.model, options["feature_cols"], options["input_shapes"], self._device
        )
        self._metrics, self._minibatch = objects["metrics"], objects["train_minibatch_fn"]

        count = len(options["label_cols"])
        losses = objects["loss"] or [make() for make in objects["loss_constructors"]]
        losses = [f.to(self._device) if isinstance(f, nn.Module) else f for f in losses]
        self._losses = losses * count if len(losses) == 1 else losses
        self._loss_weights = options["loss_weights"] or [1 / count] * count

        self.plain_optimizer = objects["optimizer"]
        # Loading moves the state to the parameters' device.
        self.plain_optimizer.load_state_dict(self.plain_optimizer.state_dict())
        for group in self.plain_optimizer.param_groups:
            if group.get("lr") is not None:
                group["lr"] = group["lr"] * worker.size
        # Every rank unpacked the same bytes, so nothing needs to be broadcast.
        self._optimizer = hvd.DistributedOptimizer(
            self.plain_optimizer,
            named_parameters=self.model.named_parameters(),
            compression=options["gradient_compression"] or hvd.Compression.none,
            backward_passes_per_step=options["backward_passes_per_step"],
        )

    def optimizer_state(self) -> dict[str, Any]:
        """With the rate of one worker, so that any number of workers can go on from it."""
        state: dict[str, Any] = self._optimizer.state_dict()
        for group in state["param_groups"]:
            if group.get("lr") is not None:
                group["lr"] = group["lr"] / self._worker.size
        return state

    def checkpoint(self) -> bytes:
        state = {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer_state(),
            "optimizer_class": type(self.plain_optimizer).__name__,
        }
        return _codec.save({**state, **self._worker.progress.record()})

    def _prepared(self, batch: Mapping[str, Any]) -> tuple[list[Tensor], list[Tensor], Any]:
        def column(name: str) -> Tensor:
            return tensor(name, Worker.column(batch, name)).to(self._device)

        options, dtype = self._options, self._inputs.dtype
        labels = [column(name) for name in options["label_cols"]]
        # Losses want a class as int64, and anything else in the type of the output.
        labels = [
            label.to(
                dtype if label.is_floating_point() or label.dtype == torch.bool else torch.long
            )
            for label in labels
        ]
        weights = options["sample_weight_col"]
        return (
            self._inputs([column(name) for name in options["feature_cols"]]),
            labels,
            column(weights).to(dtype).reshape(-1) if weights else None,
        )

    def _transform_outputs(
        self, outputs: Any, labels: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        outputs, names = as_list(outputs), self._options["label_cols"]
        if len(outputs) != len(labels):
            raise ValueError(f"the model has {len(outputs)} outputs for {len(labels)} labels")
        if self._options["label_shapes"]:
            shaped = zip(names, labels, self._options["label_shapes"])
            return outputs, [reshaped(*each, "label_shapes") for each in shaped]
        # Otherwise a loss would broadcast [n] against [n, 1], and compare all pairs of rows.
        return outputs, [
            label.reshape(output.shape) if label.numel() == output.numel() else label
            for output, label in zip(outputs, labels)
        ]

    def _loss(self, outputs: list[Tensor], labels: list[Tensor], weights: Tensor | None) -> Any:
        total: Any = 0
        for loss, share, output, label in zip(self._losses, self._loss_weights, outputs, labels):
            if weights is None:
                value = loss(output, label)
            else:
                of_rows = _unreduced(loss)(output, label).reshape(len(weights), -1).mean(1)
                value = (of_rows * weights).mean()
            total = total + share * value
        return total

    def _step(self, batch: Mapping[str, Any], index: int, means: _Means) -> None:
        inputs, labels, weights = self._prepared(batch)
        passes, optimizer = self._options["backward_passes_per_step"], self._optimizer
        if self._minibatch is not None:
            tools = (self.model, optimizer, self._transform_outputs, self._loss)
            outputs, loss = self._minibatch(*tools, inputs, labels, weights, passes, index)
            means.add(loss, *self._transform_outputs(outputs, labels))
            return
        first = index - index % passes
        group = min(passes, self._worker.job.steps - first)  # An epoch's last may be short.
        if index == first:
            optimizer.zero_grad()
        outputs, labels = self._transform_outputs(self.model(*inputs), labels)
        loss = self._loss(outputs, labels, weights)
        (loss / group).backward()
        means.add(loss, outputs, labels)
        if index == first + group - 1:
            optimizer.step()

    def train_epoch(self, batches: Iterator[Any]) -> dict[str, Any]:
        self.model.train()
        means = _Means(self._metrics, self._options["label_cols"])
        for index, batch in enumerate(itertools.islice(batches, self._worker.job.steps)):
            self._step(batch, index, means)
        return means.result("training")

    def validate(self, batches: Iterable[Any]) -> dict[str, Any]:
        self.model.eval()
        means = _Means(self._metrics, self._options["label_cols"])
        with torch.no_grad():
            for batch in itertools.islice(batches, self._worker.validation_steps):
                inputs, labels, weights = self._prepared(batch)
                outputs, labels = self._transform_outputs(self.model(*inputs), labels)
                means.add(self._loss(outputs, labels, weights), outputs, labels)
        return means.result("validation")
