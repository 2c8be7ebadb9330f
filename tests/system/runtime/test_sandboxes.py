"""Kernels whose /proc differs from Linux's."""

import sys

from support import Launch, require, why_no_hosts

# The shell keeps its process id, and so these files, when it becomes the worker.
OWN_INODE = """
mkdir "$0/$$" && touch "$0/$$/net" && mount --bind "$0/$$" /proc/$$/task/$$/ns && exec "$@"
"""
WORKER = "import horovod.numpy as hvd; hvd.init(); print(hvd.allgather_object(hvd.rank()))"


def test_local_ranks_meet_where_each_sees_its_own_inode_for_the_network_namespace(tmp_path):
    """As under some releases of gVisor. With only loopback, ranks of two hosts could not meet."""
    missing = why_no_hosts()
    require(not missing, missing)
    sandbox = ["unshare", "--net", "--mount", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    worker = ["sh", "-c", OWN_INODE, tmp_path, sys.executable, "-c", WORKER]
    with Launch([*sandbox, "hvdrun", "-np", 2, "-H", "localhost:2", *worker]) as launch:
        result = launch.finish().check()
    assert result.out(0) == result.out(1) == ["[0, 1]"]
