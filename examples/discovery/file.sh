#!/bin/sh
# Offers the hosts in a file, which you may change while the job runs.
#
#   hvdrun -np 4 --min-np 2 --host-discovery-script './file.sh hosts.txt' python train.py
#
# Replace the file with `mv`: if it is read while half written, hosts seem to have left.
exec cat -- "${1:?usage: file.sh FILE}"
