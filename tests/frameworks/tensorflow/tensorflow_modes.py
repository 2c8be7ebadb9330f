"""Runs a function eagerly, as a tf.function, or in a v1 session, and returns NumPy values."""

import pytest
import tensorflow as tf

# With one thread, a kernel that kept it while waiting for other ranks could deadlock them.
ONE_THREAD = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=1, use_per_session_threads=True)


def to_numpy(values):
    return tf.nest.map_structure(lambda x: x.numpy() if tf.is_tensor(x) else x, values)


def eagerly(body):
    return to_numpy(body())


def in_function(body):
    return to_numpy(tf.function(body, autograph=False)())


def in_session(body):
    with tf.Graph().as_default(), tf.compat.v1.Session(config=ONE_THREAD) as session:
        fetches = body()
        session.run(tf.compat.v1.global_variables_initializer())
        return session.run(fetches)


each_mode = pytest.mark.parametrize("run", [eagerly, in_function, in_session])
each_graph = pytest.mark.parametrize("run", [in_function, in_session])
