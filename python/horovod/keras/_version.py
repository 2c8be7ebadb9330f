"""The Keras that this package serves."""

from horovod._keras import versions

keras = versions.load("keras")
