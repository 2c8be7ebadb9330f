"""A Spark ML estimator that trains a Keras model.

Nothing here imports Keras until it has a model, because a worker must first learn which Keras, and
which back end, the driver uses.
"""

from horovod.spark.keras.estimator import KerasEstimator, KerasModel

__all__ = ["KerasEstimator", "KerasModel"]
