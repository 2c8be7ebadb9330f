"""The last rank goes wrong in the way that the argument names."""

import ctypes
import os
import signal
import sys
import time

import numpy

import horovod.numpy as hvd


def reduce(name):
    hvd.allreduce(numpy.ones(4), name=name)


def load_batch():
    while not os.path.exists("go"):
        time.sleep(0.05)


def hold_the_gil():
    sleep = ctypes.PyDLL(None).sleep
    while True:
        sleep(600)


way = sys.argv[1]
is_last = int(os.environ["HOROVOD_RANK"]) == int(os.environ["HOROVOD_SIZE"]) - 1
if way == "late" and is_last:
    load_batch()
hvd.init()
reduce("first")
print("pid", os.getpid())
while way == "slow":
    if is_last:
        time.sleep(0.1)
    reduce("step")
if is_last and way == "missing":
    load_batch()
if is_last and way == "gil":
    hold_the_gil()
if is_last and way == "stopped":
    os.kill(os.getpid(), signal.SIGSTOP)
reduce("other" if is_last and way == "names" else "second")
