"""The Keras that this package serves. With TF_USE_LEGACY_KERAS=1 that is `tf_keras`."""

import tensorflow as tf

from horovod._keras import versions

keras = versions.load(tf.keras.Model.__module__.partition(".")[0])
