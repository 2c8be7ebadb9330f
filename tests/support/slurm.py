"""A real Slurm on test hosts: its controller on "head", and every other host as a node.

    env = start_slurm(hosts)
    hosts.run(["salloc", "-N2", "srun", "hostname"], env=env)

Everything lives in the hosts' own directory and network, and ends when they close.
"""

import os
import shutil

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
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
NodeName={nodes} CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


def start_slurm(hosts):
    """Returns the variables that Slurm's commands need. Each node has four processors."""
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
    env["SLURM_CONF"].write_text(_CONFIGURATION.format(folder=folder, nodes=",".join(hosts.names)))
    # Unlike the one for version 2, this plugin leaves the machine's cgroups alone unless asked.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    daemons = [hosts.start_daemon([programs["slurmctld"], "-D"], HEAD, env=env)]
    daemons[0].wait_for("Running as primary controller")
    for node in hosts.names:
        (folder / f"spool.{node}").mkdir()
        daemons.append(hosts.start_daemon([programs["slurmd"], "-D"], node, env=env))
        daemons[-1].wait_for("slurmd started")
    wait_until(
        lambda: hosts.run(["sinfo", "-h", "-o", "%t"], env=env).stdout == "idle\n",
        lambda: "the nodes: " + "\n".join(str(daemon.so_far()) for daemon in daemons),
    )
    return env
