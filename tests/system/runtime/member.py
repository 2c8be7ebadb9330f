"""Joins whatever job it finds itself in, twice, and prints what it sees there."""

import json
import socket
import sys

if "mpi4py-first" in sys.argv:
    from mpi4py import MPI

import numpy as np

import horovod.numpy as hvd

hvd.init()
hvd.shutdown()
hvd.init()
if "mpi4py-later" in sys.argv:
    from mpi4py import MPI
if any(word.startswith("mpi4py") for word in sys.argv):
    assert MPI.COMM_WORLD.allreduce(1) == hvd.size()
    assert MPI.COMM_WORLD.Get_rank() == hvd.rank()
total = hvd.allreduce(np.full(100_000, hvd.rank() + 1), op=hvd.Sum)
place = [hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()]
seen = hvd.allgather_object([socket.gethostname(), *place, int(total.min())])
if hvd.rank() == 0:
    print("members", json.dumps(seen))
