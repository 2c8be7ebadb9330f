"""What horovod.keras and horovod.tensorflow.keras share. Importing it imports no framework.

Keras varies in two ways, and each has one interface: `versions.Keras` hides the differences between
Keras 2 and 3, and `backends.Backend` those between TensorFlow, PyTorch and JAX.
"""

from horovod._keras.optimizer import distribute, distribute_in_place

__all__ = ["distribute", "distribute_in_place"]
