#!/bin/sh
# Offers the nodes of your running Slurm jobs of one name. Submit more of them to grow the training
# job, and cancel some to shrink it.
#
#   sbatch --job-name pool --nodes 1 --gpus-per-node 8 --exclusive --wrap 'sleep infinity'
#   hvdrun -np 8 --min-np 8 --host-discovery-script './slurm.sh pool' python train.py
#
# hvdrun reaches the nodes over ssh, or through standing agents.
set -eu
# Not in a pipe: when squeue fails, so must this script, and then hvdrun keeps its last list.
lists=$(squeue --noheader --user="$(id -un)" --name="${1:?usage: slurm.sh JOB_NAME}" \
  --states=RUNNING --format=%N)
set -f
for list in $lists; do
  scontrol show hostnames "$list"
done
