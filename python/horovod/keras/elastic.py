"""Elastic training: state that survives the loss and the arrival of ranks."""

from horovod._keras import elastic as _shared
from horovod.common._exports import Decorator as _Decorator
from horovod.common._exports import as_function as _as_function
from horovod.keras._version import keras as _keras

run: _Decorator = _as_function(_keras.backend.hvd.elastic.run, __name__)
KerasState = _shared.KerasState
CommitStateCallback = _shared.CommitStateCallback.bind(_keras, __name__)
UpdateBatchStateCallback = _shared.UpdateBatchStateCallback.bind(_keras, __name__)
UpdateEpochStateCallback = _shared.UpdateEpochStateCallback.bind(_keras, __name__)
