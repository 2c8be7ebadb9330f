"""Keeps the ranks' models equal: the same parameters at first, and then the same gradients.

Both wrappers [compare the ranks' weights](horovod.torch.md#distributedoptimizer) at step 10 and
then every 200 steps, and fail if they differ.

After a reduction the gradient arrays hold the mean, and `rescale_grad` is left alone. In Horovod
they hold the sum, unless it has NCCL 2.10 or later. For a parameter on several devices of a rank,
the gradients are summed and then averaged over the ranks, where Horovod reduces only the first.
"""

from __future__ import annotations

import warnings
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import mxnet as mx

from horovod._variables import drift
from horovod.common import _basics, _parameters, _replicas
from horovod.common._arguments import check_predivide
from horovod.common._operation import set_size
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.mxnet._backend import backend, mxnet_errors
from horovod.mxnet.compression import Compression
from horovod.mxnet.mpi_ops import grouped_allreduce_


def _copy_first_to_rest(copies: Sequence[Any]) -> None:
    for other in copies[1:]:
        copies[0].copyto(other)


@mxnet_errors()
def _broadcast(copies: dict[str, list[Any]], root_rank: int) -> None:
    firsts = {name: arrays[0] for name, arrays in copies.items()}
    _parameters.broadcast_parameters(backend, mx.nd.NDArray, firsts, root_rank)
    for arrays in copies.values():
        _copy_first_to_rest(arrays)


def _broadcast_when_initialised(parameter: Any, name: str, root_rank: int) -> None:
    def initialise(*args: Any, **kwargs: Any) -> None:
        del parameter._init_impl
        parameter._init_impl(*args, **kwargs)
        _broadcast({name: parameter.list_data()}, root_rank)

    parameter._init_impl = initialise


def broadcast_parameters(params: Any, root_rank: int = 0, prefix: str | None = None) -> None:
    """Overwrites a dict or ParameterDict of Parameters or NDArrays with those of `root_rank`.

    A parameter whose initialisation is deferred is broadcast as soon as it has been initialised.
    """
    if not isinstance(params, (Mapping, mx.gluon.ParameterDict)):
        raise ValueError(f"params must be a dict or a ParameterDict, not {type(params).__name__}")
    for key, value in params.items():
        if not isinstance(value, (mx.gluon.Parameter, mx.nd.NDArray)):
            raise ValueError(f"{key!r} must be a Parameter or an NDArray, not {value!r}")
    if _basics.size() == 1:
        return
    ready = {}
    for key, value in sorted(params.items(), key=lambda item: str(item[0])):
        name = f"{prefix or ''}{key}"
        try:
            ready[name] = [value] if isinstance(value, mx.nd.NDArray) else value.list_data()
        except mx.gluon.parameter.DeferredInitializationError:
            _broadcast_when_initialised(value, name, root_rank)
    _broadcast(ready, root_rank)


# The averagers of process sets, whose weights differ between ranks on purpose.
_of_process_sets: weakref.WeakSet[_Averager] = weakref.WeakSet()


class _Averager:
    """Replaces gradients with their mean over a process set."""

    def __init__(self, predivide: float, process_set: ProcessSet, compression: Any) -> None:
        check_predivide(predivide)
        self.predivide = predivide
        self.process_set = process_set
        self.compression = compression
        self._steps: Counter[str] = Counter()
        self._exempt: dict[int, Any] = {}  # By id.

    @mxnet_errors()
    def count_step(self, weights: Mapping[str, Sequence[Any]], name: str) -> None:
        """Collective: now and then it compares the weights, each given by its copies."""
        if self.process_set is not global_process_set:
            self._exempt.update({id(copies[0]): copies[0] for copies in weights.values()})
            _of_process_sets.add(self)
            return
        self._steps[name] += 1
        if not _replicas.is_due(self._steps[name]) or _basics.size() == 1:
            return
        listed = list(weights.values())
        exempt = {key for each in _of_process_sets for key in each._exempt}

        def write(index: int, value: Any) -> None:
            for each in listed[index]:
                each[...] = value

        sums = [
            None if id(first) in exempt else drift.checksum_on_host(first.asnumpy())
            for first, *_ in listed
        ]
        drift.compare(name, list(weights), sums, lambda index: listed[index][0].asnumpy(), write)

    def average(self, gradients: Sequence[Any], name: str) -> None:
        if not gradients or set_size(self.process_set) == 1 or not self.process_set.included():
            return
        pairs = [self.compression.compress(gradient) for gradient in gradients]
        grouped_allreduce_(
            [sent for sent, _ in pairs],
            name=name,
            prescale_factor=1 / self.predivide,
            postscale_factor=self.predivide,
            process_set=self.process_set,
        )
        for gradient, (sent, ctx) in zip(gradients, pairs):
            restored = self.compression.decompress(sent, ctx)
            if restored is not gradient:
                restored.copyto(gradient)


class DistributedOptimizer(mx.optimizer.Optimizer):  # type: ignore[misc]
    """Averages each gradient in place before `optimizer` applies it.

    Every attribute is the wrapped optimizer's, for reading and for writing. The gradients of one
    update are always one operation, so `num_groups` has no effect.
    """

    _optimizer: Any
    _averager: _Averager

    def __init__(
        self,
        optimizer: Any,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        if not isinstance(optimizer, mx.optimizer.Optimizer):
            raise ValueError(f"optimizer must be an mx.optimizer.Optimizer, not {optimizer!r}")
        averager = _Averager(gradient_predivide_factor, process_set, Compression.none)
        object.__setattr__(self, "_optimizer", _unwrapped(optimizer))
        object.__setattr__(self, "_averager", averager)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._optimizer, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        averager = self._averager
        return type(self), (self._optimizer, averager.predivide, 0, averager.process_set)

    def create_state(self, index: Any, weight: Any) -> Any:
        return self._optimizer.create_state(index, weight)

    def create_state_multi_precision(self, index: Any, weight: Any) -> Any:
        return self._optimizer.create_state_multi_precision(index, weight)

    def set_learning_rate(self, lr: float) -> None:
        self._optimizer.set_learning_rate(lr)

    def set_lr_mult(self, args_lr_mult: Any) -> None:
        self._optimizer.set_lr_mult(args_lr_mult)

    def set_wd_mult(self, args_wd_mult: Any) -> None:
        self._optimizer.set_wd_mult(args_wd_mult)

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._average(index, weight, grad)
        self._optimizer.update(index, weight, grad, state)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._average(index, weight, grad)
        self._optimizer.update_multi_precision(index, weight, grad, state)

    def _average(self, index: Any, weight: Any, grad: Any) -> None:
        if not isinstance(index, (list, tuple)):
            index, weight, grad = [index], [weight], [grad]
        name, names = ",".join(map(str, index)), self._optimizer.idx2name
        self._averager.count_step({names.get(i, str(i)): [w] for i, w in zip(index, weight)}, name)
        self._averager.average(grad, name)


def _unwrapped(optimizer: Any) -> Any:
    if not isinstance(optimizer, DistributedOptimizer):
        return optimizer
    warnings.warn(
        "the optimizer is a DistributedOptimizer already; it is unwrapped, so that gradients are "
        "not reduced twice",
        stacklevel=3,
    )
    return optimizer._optimizer


class DistributedTrainer(mx.gluon.Trainer):  # type: ignore[misc]
    """A Trainer that averages the gradients over the ranks instead of using a KVStore.

    All gradients are one operation, so `num_groups` has no effect.

    That operation is named `<prefix>gradients`.
    """

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: Any = None,
        compression: Any = Compression.none,
        gradient_predivide_factor: float = 1.0,
        prefix: str | None = None,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        self._averager = _Averager(gradient_predivide_factor, process_set, compression)
        self._operation_name = f"{prefix or ''}gradients"
        if isinstance(params, (list, tuple)):
            # A list that was made from a set has another order on each rank.
            params = sorted(params, key=lambda parameter: getattr(parameter, "name", ""))
        super().__init__(params, _unwrapped(optimizer), optimizer_params, kvstore=None)

    def _allreduce_grads(self) -> None:
        params = [p for p in self._params if p.grad_req != "null"]
        weights = {f"{p.name} ({i})": p.list_data() for i, p in enumerate(params)}
        self._averager.count_step(weights, self._operation_name)
        copies = [p.list_grad() for p in params]
        # A rank's own devices are summed, as by a KVStore.
        for first, *others in copies:
            for other in others:
                first += other.as_in_context(first.ctx)
        self._averager.average([arrays[0] for arrays in copies], self._operation_name)
        for arrays in copies:
            _copy_first_to_rest(arrays)
