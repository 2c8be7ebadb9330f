"""Callbacks for fit()."""

from horovod._keras import callbacks as _shared
from horovod.tensorflow.keras._version import keras as _keras

BestModelCheckpoint = _shared.BestModelCheckpoint.bind(_keras, __name__)
BroadcastGlobalVariablesCallback = _shared.BroadcastGlobalVariablesCallback.bind(_keras, __name__)
LearningRateScheduleCallback = _shared.LearningRateScheduleCallback.bind(_keras, __name__)
LearningRateWarmupCallback = _shared.LearningRateWarmupCallback.bind(_keras, __name__)
MetricAverageCallback = _shared.MetricAverageCallback.bind(_keras, __name__)
