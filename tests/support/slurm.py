"""A real Slurm on test hosts: its controller on "head", and every other host as a node.

    env = start_slurm(hosts)
    hosts.run(["salloc", "-N2", "srun", "hostname"], env=env)

Everything lives in the hosts' own directory and network, and ends when they close.
"""

import contextlib
import os
import re
import shutil
import tempfile
from pathlib import Path

from .hosts import HEAD
from .launch import wait_until
from .prerequisites import require

_CONFIGURATION = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool.%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
MailProg=/bin/true
TmpFS=/run
ProctrackType=proctrack/{tracking}
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName={nodes} CPUs=4 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


# In its own cgroup namespace, the hierarchy that slurmd mounts begins at the cgroup that it is in.
_IN_OWN_CGROUP = """
mount -n -t tmpfs cgroups /sys/fs/cgroup
mkdir /sys/fs/cgroup/freezer
mount -n -t cgroup -o freezer freezer /sys/fs/cgroup/freezer
exec "$@"
"""


@contextlib.contextmanager
def child_cgroup():
    """A new child of this process's freezer cgroup. It must be empty by the end of the block."""
    own = re.search(r"^\d+:freezer:/(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
    parent = Path("/sys/fs/cgroup/freezer", own[1] if own else "")
    require(own and os.access(parent, os.W_OK), "a writable freezer cgroup of version 1")
    child = tempfile.mkdtemp(prefix="hvdrun-test-", dir=parent)

    def remove():
        for folder, _, _ in os.walk(child, topdown=False):
            with contextlib.suppress(OSError):  # A killed process takes a moment to leave.
                os.rmdir(folder)
        return not os.path.exists(child)

    try:
        yield Path(child)
    finally:
        wait_until(remove, f"{child} to empty")


def _start_slurmd(hosts, node, slurmd, env, cgroup):
    if not cgroup:
        return hosts.start_daemon([slurmd, "-D"], node, env=env)
    (cgroup / node).mkdir()
    words = ["unshare", "--cgroup", "--mount", "sh", "-ec", _IN_OWN_CGROUP, "sh", slurmd, "-D"]
    procs = cgroup / node / "cgroup.procs"
    return hosts.start_daemon(words, node, env=env, preexec_fn=lambda: procs.write_text("0"))


def start_slurm(hosts, cgroup=None):
    """Returns the variables that Slurm's commands need. Each node has four processors and two GPUs.

    With a `child_cgroup()`, Slurm tracks processes below that, as it does by default, and signals
    only its own tasks. Otherwise it follows their ancestry, and signals them all.
    """
    programs = {}
    for name in ("munged", "slurmctld", "slurmd", "srun"):
        programs[name] = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
        require(programs[name], f"Slurm's {name}")
    folder = hosts.directory / "slurm"
    (folder / "state").mkdir(parents=True)
    (folder / "munge.key").write_bytes(os.urandom(64))
    (folder / "munge.key").chmod(0o600)
    munged = [programs["munged"], "--foreground", "--force", f"--socket={folder}/munge.socket"]
    munged += [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    hosts.start_daemon(munged, HEAD)
    wait_until((folder / "munge.socket").exists, "munged")
    env = {"SLURM_CONF": folder / "slurm.conf"}
    settings = {"nodes": ",".join(hosts.names), "tracking": "cgroup" if cgroup else "linuxproc"}
    env["SLURM_CONF"].write_text(_CONFIGURATION.format(folder=folder, **settings))
    for gpu in range(2):
        (folder / f"gpu{gpu}").symlink_to("/dev/null")  # Slurm insists on a device.
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    # Unlike the one for version 2, this plugin leaves the machine's cgroups alone unless asked.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    daemons = [hosts.start_daemon([programs["slurmctld"], "-D"], HEAD, env=env)]
    daemons[0].wait_for("Running as primary controller")
    for node in hosts.names:
        (folder / f"spool.{node}").mkdir()
        daemons.append(_start_slurmd(hosts, node, programs["slurmd"], env, cgroup))
        daemons[-1].wait_for("slurmd started")
    wait_until(
        lambda: hosts.run(["sinfo", "-h", "-o", "%t"], env=env).stdout == "idle\n",
        lambda: "the nodes: " + "\n".join(str(daemon.so_far()) for daemon in daemons),
    )
    return env
