#!/usr/bin/env bash
# A private Slurm of one node, for the tests. It needs root, and Debian's slurmctld, slurmd, slurm-client and munge.
#
#   slurm.sh start FOLDER    then put FOLDER/bin first in PATH
#   slurm.sh stop FOLDER
#
# It has a network namespace of its own, so it listens to nothing outside, and its jobs have no network.
set -euo pipefail
folder=$(realpath "$2")
network=fromzero-slurm-$(cksum <<<"$folder" | cut -d' ' -f1)
export SLURM_CONF=$folder/slurm.conf

if [[ $1 == stop ]]; then
    "$folder/bin/scancel" --user "$(id -un)" || true
    # Everything in the namespace was started by this script or its jobs.
    ip netns pids "$network" | xargs --no-run-if-empty kill -KILL || true
    ip netns delete "$network"
    exit
fi

ip netns add "$network"
ip -n "$network" link set lo up
# With only a loopback address, Slurm's name lookups fail.
ip -n "$network" link add spare type veth peer name unused
ip -n "$network" address add 192.0.2.1/32 dev spare
inside=(nsenter "--net=/run/netns/$network")

mkdir -p "$folder"/{bin,state,spool}
for command in sbatch srun squeue sinfo scancel scontrol; do
    printf '#!/bin/sh\nSLURM_CONF=%q exec %s %q "$@"\n' "$SLURM_CONF" "${inside[*]}" "$(command -v $command)" \
        >"$folder/bin/$command"
    chmod +x "$folder/bin/$command"
done
echo CgroupPlugin=cgroup/v1 >"$folder/cgroup.conf"
cat >"$SLURM_CONF" <<CONF
ClusterName=tests
SlurmctldHost=$(hostname -s)(127.0.0.1)
AuthInfo=socket=$folder/munge.socket,cred_expire=5
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdLogFile=$folder/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
CONF

(umask 077 && head -c 128 /dev/urandom >"$folder/munge.key")
"${inside[@]}" munged --force --socket "$folder/munge.socket" --key-file "$folder/munge.key" \
    --pid-file "$folder/munged.pid" --log-file "$folder/munged.log" --seed-file "$folder/munged.seed"
"${inside[@]}" slurmctld
"${inside[@]}" slurmd
for _ in {1..60}; do
    [[ $("$folder/bin/sinfo" --noheader --partition main --format %t) == idle ]] && exit
    sleep 0.5
done
tail "$folder"/*.log >&2
exit 1
