"""DistributedOptimizer."""

from __future__ import annotations

import contextlib
import copyreg
import numbers
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from horovod._counts import positive_integer
from horovod.common import _job
from horovod.common._arguments import check_adasum, check_predivide, choose_groups
from horovod.common._operation import Adasum, Average, Max, Min, Product, Sum, set_id
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.torch import _drift, _joining
from horovod.torch._adasum import UpdateCombiner
from horovod.torch._backend import uncompiled
from horovod.torch._exchange import Options
from horovod.torch._synchronizer import Synchronizer
from horovod.torch.compression import Compression
from horovod.torch.mpi_ops import allreduce

__all__ = ["DistributedOptimizer"]


@dataclass
class _State:
    """All that wrapping adds to an optimizer, in one attribute that no base class has."""

    original: Optimizer
    options: Options
    # By id. Holding the parameters keeps their ids from being reused.
    names: dict[int, tuple[str, Tensor]]
    # At most one of these is set; neither where nothing is communicated.
    gradients: Synchronizer | None = None
    updates: UpdateCombiner | None = None
    synchronized: bool = False
    skipping: bool = False
    progress: _joining.Progress | None = None  # For the global set.


class _Distributed(Optimizer):
    """Goes before the user's optimizer class among the bases of the wrapper's class."""

    _horovod: _State

    def _horovod_parameters(self) -> list[tuple[str, Tensor]]:
        return [
            self._horovod.names.get(id(param)) or (f"allreduce.noname.{group}.{index}", param)
            for group, members in enumerate(self.param_groups)
            for index, param in enumerate(members["params"])
        ]

    def _horovod_track(self) -> None:
        """Notices parameters that were added or removed, by whatever means."""
        reducer = self._horovod.gradients or self._horovod.updates
        if reducer and not reducer.tracks([p for g in self.param_groups for p in g["params"]]):
            reducer.track(self._horovod_parameters())

    @uncompiled
    def _horovod_synchronize(self, **how: bool) -> None:
        if self._horovod.gradients:
            self._horovod_track()
            self._horovod.gradients.synchronize(**how)

    @uncompiled
    def synchronize(self) -> None:
        """Reduces what is not yet reduced, as after an accumulation that was cut short."""
        self._horovod_synchronize()
        if self._horovod.gradients:
            self._horovod.gradients.reset_counts()
        self._horovod.synchronized = not self._horovod.updates

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """A context in which step() takes the gradients as they are. Use it after synchronize()."""
        state = self._horovod
        if state.updates:
            raise AssertionError("skip_synchronize() does not work with Adasum")
        skipping, state.skipping = state.skipping, True
        try:
            yield
        finally:
            state.skipping = skipping

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Changes how many passes make one step."""
        passes = positive_integer("backward_passes_per_step", passes)
        if self._horovod.gradients:
            self._horovod.gradients.passes_per_step = passes
            self._horovod.gradients.reset_counts()

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Steps on gradients that are the same on all ranks.

        An optimizer that may act on the closure's loss gets the reduced loss. That is LBFGS, and
        any from outside `torch.optim`.
        """
        state = self._horovod
        again, state.synchronized = state.synchronized, False
        if again and not state.skipping:
            warnings.warn(
                "step() after synchronize() reduces the gradients a second time; "
                "call it inside `with optimizer.skip_synchronize():`",
                stacklevel=2,
            )
        # A scheduler that was made before wrapping watches the original for steps.
        vars(state.original).update(_opt_called=True)
        if hasattr(state.original, "_step_count"):
            state.original._step_count += 1
        if state.progress:
            state.progress.steps += 1
        base_step = super().step
        if state.updates:
            return self._horovod_adasum_step(closure, lambda: base_step(*args, **kwargs))
        if state.gradients and not state.skipping:
            self._horovod_synchronize(again=again, only_passes=closure is not None)
            closure = closure and self._horovod_closure(closure)
        if closure is not None or args:
            args = (closure, *args)
        result = base_step(*args, **kwargs)
        if state.gradients:
            state.gradients.mark_consumed()
        return result

    # The base class's step() runs the step hooks. This keeps PyTorch from running them twice.
    step.hooked = True  # type: ignore[attr-defined]

    def _horovod_adasum_step(self, closure: Any, local_step: Callable[[], Any]) -> Any:
        assert self._horovod.updates is not None
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._horovod_track()
        self._horovod.updates.step(local_step)
        return loss

    def _horovod_closure(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        state = self._horovod
        base = type(state.original)
        # An optimizer that acts on the loss must see the same one on all ranks.
        ignores_loss = base.__module__.startswith("torch.optim") and base is not torch.optim.LBFGS

        def evaluate() -> Any:
            assert state.gradients is not None
            loss = closure()
            self._horovod_synchronize()
            state.gradients.reset_counts()
            state.synchronized = False
            is_number = isinstance(loss, (Tensor, numbers.Real))
            if ignores_loss or not is_number or not state.gradients.takes_part():
                return loss
            local = (
                loss.detach() if torch.is_tensor(loss) else torch.tensor(loss, dtype=torch.double)
            )
            name, options = f"{state.gradients.label}.loss", state.options
            combined = allreduce(local, name=name, op=options.op, process_set=options.process_set)
            return combined if torch.is_tensor(loss) else combined.item()

        return evaluate

    @uncompiled
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        super().zero_grad(*args, **kwargs)
        self._horovod.synchronized = False
        if self._horovod.gradients:
            self._horovod.gradients.mark_consumed()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is a plain optimizer, as this one belongs to a job and to its own parameters."""
        base = type(self._horovod.original)
        plain = object.__new__(base)
        vars(plain).update({k: v for k, v in vars(self).items() if k not in ("_horovod", "step")})
        return copyreg._reconstructor, (base, object, None), plain.__getstate__()  # type: ignore[attr-defined]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._horovod_track()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = self._horovod
        state.synchronized = False
        if state.gradients:
            state.gradients.reset_counts()
        result = super().load_state_dict(*args, **kwargs)
        # Loading replaces these two, and a scheduler may hold the original.
        for shared in ("state", "param_groups"):
            if shared in vars(self):
                vars(state.original)[shared] = vars(self)[shared]
        return result


def options_of(optimizer: Any) -> Options | None:
    return optimizer._horovod.options if isinstance(optimizer, _Distributed) else None


def synchronizer_of(optimizer: Any) -> Synchronizer | None:
    return optimizer._horovod.gradients if isinstance(optimizer, _Distributed) else None


def _param_groups(optimizer: _Distributed) -> Any:
    """Reading `param_groups` is the only sign that a GradScaler is about to look for overflow.

    If it looked at local gradients, as after an accumulation that was cut short, some ranks would
    skip the step and shrink their scale while the others went on.
    """
    if (caller := sys._getframe(1)).f_code.co_name == "_unscale_grads_":
        if optimizer._horovod.progress and "self" in caller.f_locals:
            optimizer._horovod.progress.steps += 1  # The scaler changes even if it skips the step.
            optimizer._horovod.progress.scaler = weakref.ref(caller.f_locals["self"])
        if optimizer._horovod.updates:
            optimizer._horovod.updates.share_overflow()
        elif not optimizer._horovod.synchronized:
            optimizer._horovod_synchronize(scaler=True)
    return vars(optimizer)["param_groups"]


def _set_param_groups(optimizer: _Distributed, groups: Any) -> None:
    vars(optimizer)["param_groups"] = groups


def _checked_names(
    named_parameters: Iterable[Any] | None, optimizer: Optimizer
) -> dict[int, tuple[str, Tensor]]:
    if named_parameters is None:
        return {}
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "named_parameters must hold (name, parameter) tuples, as model.named_parameters() does"
        )
    repeated = [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]
    if repeated:
        raise ValueError(f"the names in named_parameters must be unique; repeated: {repeated}")
    names = {id(param): (str(name), param) for name, param in pairs}
    for group, members in enumerate(optimizer.param_groups):
        for index, param in enumerate(members["params"]):
            if id(param) not in names:
                raise ValueError(
                    f"named_parameters has no name for parameter {index} of the optimizer's "
                    f"group {group}, whose shape is {list(param.shape)}"
                )
    return names


def _checked_groups(groups: Any) -> int | dict[int, int]:
    if isinstance(groups, int) and groups > 0:
        return groups
    if not isinstance(groups, (list, tuple, type(None))):
        raise ValueError(f"groups must be a positive int or lists of parameters, not {groups!r}")
    numbered: dict[int, int] = {}
    for number, group in enumerate(groups or ()):
        for param in [None] if torch.is_tensor(group) or not isinstance(group, Iterable) else group:
            if not torch.is_tensor(param):
                raise ValueError(f"groups[{number}] is not a list of parameters")
            if id(param) in numbered:
                raise ValueError(f"a parameter of groups[{number}] is listed twice")
            numbered[id(param)] = number
    return numbered


def _wrap(state: _State) -> _Distributed:
    """Makes an optimizer of a derived class that shares all the attributes of the original."""
    base, attributes = type(state.original), dict(vars(state.original))
    members: dict[str, Any] = {"__module__": __name__, "__doc__": base.__doc__}
    if "param_groups" in attributes:
        members["param_groups"] = property(_param_groups, _set_param_groups)
    attributes.pop("step", None)  # A scheduler's wrapper, which would step the original.
    wrapper: _Distributed = object.__new__(type(base.__name__, (_Distributed, base), members))
    vars(wrapper).update(attributes, _horovod=state)
    return wrapper


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Wraps an optimizer so that all ranks step on the same gradients, by default their average.

    N ranks then give what one process gives on the combined batch. The result is of a derived
    class, and shares the original's parameter groups, state and hooks. A pickled or copied one is a
    plain optimizer with the same state: wrap it again to train with it.

    - `named_parameters`: `(name, parameter)` pairs. The names match parameters across ranks, and
      appear in errors and the timeline. Without them, parameters match by position.
    - `compression`: applied to dense gradients.
    - `backward_passes_per_step`: with k, the k-th pass and any after it reduce, and earlier ones
      only add to the local gradients. The sum is not divided by k.
    - `op`: `Average`, `Sum` or `Adasum`. With `Adasum`, `step()` runs the wrapped optimizer on
      local gradients and combines the ranks' updates. Optimizer state then stays local,
      `synchronize()` does nothing, and `skip_synchronize()` is an `AssertionError`.
    - `gradient_predivide_factor`: with `Average`, divides by this before summing, and by the rest
      of N after.
    - `groups`: a number of buckets, or lists of parameters that travel together. `num_groups` is
      deprecated.
    - `sparse_as_dense`: sends sparse gradients as dense ones.
    - `process_set`: ranks outside it step on their own gradients.

    **When gradients are reduced.** They travel in buckets while `backward()` runs, and are final
    when it returns. So these need no special code: `GradScaler`, clipping, several optimizers,
    checkpointing, tied weights, branches that only some ranks take, unfreezing, `add_param_group`,
    schedulers and `torch.compile`. A gradient that a rank lacks counts as zeros, and one that all
    ranks lack stays `None`.

    **Rules.**

    - All members make their optimizers, add parameter groups and call `step()` in the same order.
    - `backward()` is a collective. To differentiate on one rank only, use `torch.autograd.grad`.
    - A rank whose passes did not reach an optimizer, or were fewer than k while another rank's were
      not, catches up in its next `step()` or `synchronize()`. It must get there before it waits for
      any other collective.
    - Gradients are still local after an accumulation that was cut short, on a rank that had no
      batch, and in the older of two optimizers that share a parameter. `step()`, `GradScaler`,
      `clip_grad_norm_` and `clip_grad_value_` reduce them first, and the last two are wrapped for
      that. Before other code reads them there, call `synchronize()`. If it changes them without
      that, `step()` raises in the first two cases, unless all ranks have multiplied by or added the
      same. The check samples eight gradients.
    - Optimizers that run at once on several threads must be made on those threads.

    **Changed gradients.** If the script has changed them after `backward()`, `step()` compares the
    ranks' gradients, and reduces them again if they differ. On a GPU, once a change such as
    clipping has been alike three times, the GPUs compare without the host waiting, and a difference
    is [an error](gpu.md#launching-ahead). A change through `grad.data` leaves no trace, so the
    first steps compare all gradients, and later ones a sample of those on the CPU.

    **Equal replicas.** At step 10, and then every 200 steps, the ranks compare a checksum of their
    parameters. A difference of up to 64 units in the last place, as different processors cause, is
    removed. A larger one is a `HorovodMismatchError` that names the ranks and the parameter.
    Parameters that no rank trains, or that an optimizer of another process set has, are left out.
    `HVDRUN_CHECK_REPLICAS=0` turns the check off, for replicas that are meant to differ.

    **Overlap.** The first step, and the first after a `join()`, learn the buckets and do not
    overlap with the pass. Nor does a parameter that has a post-accumulate hook of your own, or any
    step before PyTorch 2.1. CPU gradients on a single host wait for the end of the pass unless a
    core is spare, because reducing them earlier would take one from the pass. From PyTorch 2.7,
    where buckets overlap, `torch.compile` cuts a model's graph at their size, as it does for DDP.
    Wrap the optimizer before the first compiled call. `torch._dynamo.config.optimize_ddp = False`
    turns that off.

    **Memory.** From PyTorch 2.1, unless it compresses, the optimizer manages the memory of CPU
    gradients of at least 256 KiB:

    - It lets glibc keep freed memory of twice their size plus 64 MiB, and at most 1 GiB, so that a
      step does not fetch their pages from the kernel again. It leaves glibc alone if you have set
      one of its `MALLOC_*_` limits.
    - If they add up to 32 MiB, they move to shared memory, which stays allocated between steps and
      is not in `/dev/shm`. Their storage cannot be resized. A gradient that you keep a reference to
      is never overwritten by a later one, and a `grad` that you assigned stays where it is.

    **In stall reports**, its operations have names that end in `.control`, `.used_parameters` or
    `.bucket`. The missing rank has not reached that `backward()` or `step()`.
    """
    passes = positive_integer("backward_passes_per_step", backward_passes_per_step)
    if op not in (Average, Sum, Adasum, Min, Max, Product):
        raise ValueError(f"op must be one of Horovod's reductions, such as hvd.Average, not {op!r}")
    check_predivide(gradient_predivide_factor, op)
    check_adasum(op, process_set)
    options = Options(
        process_set,
        op,
        gradient_predivide_factor,
        compression,
        sparse_as_dense,
        _checked_groups(choose_groups(groups, num_groups, stacklevel=2)),
    )
    if isinstance(optimizer, _Distributed):
        optimizer = optimizer._horovod.original
    state = _State(optimizer, options, _checked_names(named_parameters, optimizer))
    wrapper = _wrap(state)
    size, named = _job.require().size, wrapper._horovod_parameters()
    set_id(process_set)
    # An elastic job may grow, and its ranks move in and out of process sets.
    communicates = _job.flag("HOROVOD_ELASTIC") or (size > 1 and process_set.included())
    if communicates and op == Adasum:
        state.updates = UpdateCombiner(named, options)
    elif communicates:
        state.gradients = Synchronizer(named, options, passes)
    reducer = state.gradients or state.updates
    if process_set is not global_process_set:
        _drift.exempt(param for _, param in named)
    elif reducer is not None:
        state.progress = _joining.Progress(wrapper, reducer, shares_state=op != Adasum)
    return wrapper
