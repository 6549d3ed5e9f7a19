#!/bin/bash
# A real Slurm with three nodes, each with its own host name, address and /dev/shm. It has no route
# out. cluster.py starts this as process 1 of new network, mount and PID namespaces, so killing it
# ends everything. Its argument is an empty folder.
set -eu
[ $$ = 1 ] || { echo "This must run in namespaces of its own." >&2; exit 2; }
state=$1
cd "$state"

ip link set lo up
ip link add switch up type bridge
ip address add 10.77.0.1/24 dev switch
printf '127.0.0.1 localhost\n10.77.0.1 %s\n' "$(hostname)" >hosts
for n in 1 2 3; do echo "10.77.0.1$n node$n" >>hosts; done
mount --bind hosts /etc/hosts
echo "nameserver 127.0.0.1" >resolv.conf
mount --bind resolv.conf /etc/resolv.conf
mount -t tmpfs none /run

export SLURM_CONF=$state/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=$(hostname -s)(10.77.0.1)
AuthInfo=socket=/run/munge.socket
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/spool-%n
SlurmdPidFile=/run/%n.pid
MailProg=/bin/true
# No cgroups, and the cores and memory are only declared.
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=20
NodeName=node[1-3] NodeAddr=10.77.0.[11-13] CPUs=16 RealMemory=64000
PartitionName=main Nodes=ALL Default=YES
END

mungekey --create --keyfile /run/munge.key
munged --force --key-file /run/munge.key --socket /run/munge.socket --pid-file /run/munge.pid \
    --seed-file /run/munge.seed --log-file /run/munge.log
slurmctld -D >controller.log 2>&1 &
for n in 1 2 3; do
    ip netns add node$n
    ip link add cable$n up master switch type veth peer name eth0 netns node$n
    ip -n node$n address add 10.77.0.1$n/24 dev eth0
    ip -n node$n link set eth0 up
    ip -n node$n link set lo up
    mkdir shm$n
    nsenter --net=/run/netns/node$n unshare --uts --mount sh -c "
        hostname node$n
        mount --bind shm$n /dev/shm
        exec strace -f --seccomp-bpf -qq -e trace=connect -e signal=none -o connects$n slurmd -D" \
        >node$n.log 2>&1 &
done
touch started
wait
