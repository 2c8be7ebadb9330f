"""The functions that both public modules export.

A collective returns a tensor of the back end, or a NumPy value in a TensorFlow v1 graph.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from horovod._keras import variables as _variables
from horovod._keras.optimizer import distribute, distribute_in_place
from horovod._keras.options import one_or_many
from horovod._keras.synchronizer import synchronizers
from horovod._keras.versions import Keras
from horovod.common._collectives import choose_op
from horovod.common._compression import Compression
from horovod.common._operation import Average
from horovod.common.process_sets import ProcessSet, global_process_set


class Functions:
    """A public module exports the methods of one instance."""

    def __init__(self, keras: Keras) -> None:
        self._keras = keras

    def _collective(self, kind: str, value: Any, **options: Any) -> Any:
        keras = self._keras
        result = getattr(keras.backend.hvd, kind)(keras.tensor(value), **options)
        if keras.backend.builds_v1_graph():
            return keras.module.backend.get_value(result)
        return result

    def allreduce(
        self,
        value: Any,
        name: str | None = None,
        average: bool | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        op: int | None = None,
        compression: Any = Compression.none,
    ) -> Any:
        """Returns the reduction of all ranks' values, by default their average."""
        return self._collective(
            "allreduce",
            value,
            name=name,
            op=choose_op(average, op),
            prescale_factor=prescale_factor,
            postscale_factor=postscale_factor,
            compression=compression,
        )

    def allgather(self, value: Any, name: str | None = None) -> Any:
        """Concatenates all ranks' values on dimension 0."""
        return self._collective("allgather", value, name=name)

    def broadcast(self, value: Any, root_rank: int, name: str | None = None) -> Any:
        """Returns the value of `root_rank`."""
        return self._collective("broadcast", value, root_rank=root_rank, name=name)

    def reducescatter(self, value: Any, name: str | None = None, op: int = Average) -> Any:
        """Reduces all ranks' values, and returns this rank's share of the rows."""
        return self._collective("reducescatter", value, name=name, op=op)

    def broadcast_variables(
        self, variables: Iterable[Any], root_rank: int, process_set: ProcessSet = global_process_set
    ) -> None:
        """Gives Keras variables the values that they have on `root_rank`.

        Call it outside of compiled functions.
        """
        listed = one_or_many(variables, self._keras.variable_types, "variables must be a variable")
        _variables.broadcast(self._keras, listed, root_rank, process_set)

    def broadcast_global_variables(self, root_rank: int) -> None:
        """Broadcasts all variables of a TensorFlow v1 graph, in Keras's session."""
        backend = self._keras.backend
        if not backend.builds_v1_graph():
            raise RuntimeError(
                "broadcast_global_variables() needs a TensorFlow v1 graph; use "
                "hvd.callbacks.BroadcastGlobalVariablesCallback or hvd.broadcast_variables()"
            )
        _variables.broadcast(self._keras, backend.math.compat.v1.global_variables(), root_rank)

    def PartialDistributedOptimizer(
        self,
        optimizer: Any,
        name: str | None = None,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Any = Compression.none,
        sparse_as_dense: bool = False,
        gradient_predivide_factor: float = 1.0,
        op: int = Average,
        backward_passes_per_step: int = 1,
        average_aggregated_gradients: bool = False,
        groups: Any = None,
        process_set: ProcessSet = global_process_set,
        local_layers: Any = None,
        scale_local_gradients: bool = True,
    ) -> Any:
        """A DistributedOptimizer with which each rank keeps its gradients for `local_layers`."""
        options = locals().copy()
        del options["self"]
        return distribute(**options)

    def load_model(
        self,
        filepath: Any,
        custom_optimizers: Iterable[type] | None = None,
        custom_objects: dict[str, Any] | None = None,
        compression: Any = Compression.none,
        legacy_opts: bool = False,
        **options: Any,
    ) -> Any:
        """Loads a model, and makes its optimizer distributed with the state that was saved.

        `options` are further keywords of DistributedOptimizer. `legacy_opts` has no effect: the
        file names the optimizer.

        The file does not record the arguments of `DistributedOptimizer`, so repeat them here. List
        optimizer classes of your own in `custom_optimizers` or `custom_objects`.
        """
        module, custom_objects = self._keras.module, dict(custom_objects or {})
        classes = {kind.__name__: kind for kind in custom_optimizers or ()}
        model = module.models.load_model(filepath, custom_objects={**classes, **custom_objects})
        optimizer = getattr(model, "optimizer", None)
        if optimizer is not None and not synchronizers(optimizer):
            distribute_in_place(model, compression=compression, **options)
        return model
