#!/bin/bash
# Slurm on one host, with nccl-exporter installed by its own script. It must be PID 1 of private namespaces
# (see sandbox.py), where what the installer writes goes to memory.
# Usage: slurm.sh STATE CHECKOUT WHEELS PACKAGES installed|bare
set -eu
[ $$ = 1 ] || { echo "not in a PID namespace of its own" >&2; exit 1; }
state=$1 checkout=$2 wheels=$3 packages=$4 exporter=$5
cd "$state"
hostname node1
ip link set lo up
# Slurm's resolver asks for an address of a family that some interface other than loopback has.
ip link add node0 type bridge
ip addr add 192.0.2.1/32 dev node0
ip link set node0 up
for folder in /run /mnt /home; do mount -t tmpfs -o mode=0755 none $folder; done
for folder in /etc /opt /usr/local/bin /var/log; do
    mkdir -p /run/upper$folder /run/work$folder
    mount -t overlay -o lowerdir=$folder,upperdir=/run/upper$folder,workdir=/run/work$folder none $folder
done
printf "127.0.0.1 localhost\n192.0.2.1 node1\n" >/run/hosts
mount --bind /run/hosts /etc/hosts

useradd --create-home trainer
useradd --no-create-home visitor
mkdir -m 0777 /mnt/job /mnt/packages
mount --bind -o ro "$packages" /mnt/packages
cp "$checkout/tests/cluster/train.py" /mnt/job
mungekey --create --force --keyfile /etc/munge/munge.key
prolog=
if [ "$exporter" = installed ]; then
    PYTHON=/usr/bin/python3 PIP_NO_INDEX=1 PIP_FIND_LINKS=$wheels "$checkout/deploy/systemd/install.sh"
    prolog=TaskProlog=/opt/nccl-exporter/task-prolog.sh
fi

mkdir -p /run/munge /run/slurm/{controller,node1,node2}
install -m 0600 /etc/munge/munge.key /run/munge/key
munged --force --key-file /run/munge/key --seed-file /run/munge/seed --log-file "$state/munge.log"
cat >/etc/slurm/slurm.conf <<END
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
StateSaveLocation=/run/slurm/controller
SlurmdSpoolDir=/run/slurm/%n
SlurmdPidFile=/run/slurm/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerType=sched/backfill
SchedulerParameters=bf_interval=2
MpiDefault=none
MailProg=/bin/true
$prolog
GresTypes=gpu
NodeName=node1 CPUs=8 Port=6821 Gres=gpu:2
# The components of a heterogeneous job need a node each.
NodeName=node2 NodeHostname=node1 CPUs=8 Port=6822
PartitionName=all Nodes=ALL Default=YES State=UP
END
# Slurm hands out any device as a GPU. These two are copies of /dev/null.
for gpu in 0 1; do mknod /run/gpu$gpu c 1 3; done
echo "NodeName=node1 Name=gpu File=/run/gpu[0-1]" >/etc/slurm/gres.conf
echo CgroupPlugin=cgroup/v1 >/etc/slurm/cgroup.conf
slurmctld -D >controller.log 2>&1 &
for node in node1 node2; do slurmd -D -N $node >$node?.log 2>&1 & done
for _ in $(seq 60); do
    [ "$(sinfo --noheader --format=%T)" != idle ] || { touch ready; wait; }
    sleep 1
done
cat controller.log node?.log
