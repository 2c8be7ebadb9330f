"""Reduces ELEMENTS values again and again, and prints the error that ends that."""

import sys

import numpy as np

import horovod.numpy as hvd

hvd.init()
ones = np.ones(int(sys.argv[1]), np.float32)
hvd.allreduce(ones)
print("running", flush=True)
try:
    while True:
        assert (hvd.allreduce(ones, op=hvd.Sum, name="ones") == hvd.size()).all()
except hvd.HorovodInternalError as error:
    print(error)
