#!/bin/sh
# cluster.sh ssh|slurm: starts real daemons for the nodes n1 and n2, prints `ready`, and stays until its input ends.
# Run it in namespaces of its own, so that nothing can leave them and every daemon ends with it.
# For ssh, the files n1.env and n2.env have each node's variables.
set -eu
here=$PWD
PATH=$PATH:/usr/sbin:/sbin
hostname head
ip link set lo up
mount -t tmpfs none /run

until_it_works() {
    for _ in $(seq 200); do "$@" >/dev/null 2>&1 && return; sleep 0.1; done
    tail "$here"/*.log >&2
    exit 1
}

if [ "$1" = ssh ]; then
    mkdir /run/sshd
    ssh-keygen -q -t ed25519 -N '' -f host && ssh-keygen -q -t ed25519 -N '' -f id
    for n in 1 2; do
        printf 'Host n%s\n HostName 127.0.0.1%s\n' $n $n >>ssh_config
        printf '%s\n' "ListenAddress 127.0.0.1$n" "AuthorizedKeysFile $here/id.pub" "SetEnv $(cat n$n.env)" \
            'StrictModes no' 'PidFile none' 'UsePAM no' 'Banner /etc/os-release' >n$n.config
        unshare --uts --pid --fork --mount-proc sh -c "hostname n$n; exec $(command -v sshd) -D -e -f n$n.config -h $here/host" \
            >n$n.log 2>&1 &
    done
    printf 'Host *\n IdentityFile %s\n StrictHostKeyChecking no\n UserKnownHostsFile /dev/null\n' "$here/id" >>ssh_config
    for n in 1 2; do until_it_works ssh -n -F ssh_config n$n true; done
else
    # With `lo` alone, getaddrinfo finds nothing.
    ip link add lan type bridge && ip address add 10.9.9.1/24 dev lan && ip link set lan up
    mkdir /run/slurm
    printf '%s\n' ClusterName=t 'SlurmctldHost=head(127.0.0.1)' SlurmUser=root AuthInfo=socket=/run/munge.socket \
        StateSaveLocation=/run/slurm SlurmdSpoolDir=/run/spool-%n SlurmdPidFile=/run/%n.pid SlurmctldPidFile=/run/ctld.pid \
        ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none SelectType=select/cons_tres \
        SlurmdParameters=config_overrides ReturnToService=2 \
        'NodeName=n1 NodeHostname=head NodeAddr=127.0.0.1 Port=17001 CPUs=2' \
        'NodeName=n2 NodeHostname=head NodeAddr=127.0.0.1 Port=17002 CPUs=2' \
        'PartitionName=p Nodes=n[1-2] Default=YES State=UP' >slurm.conf
    export SLURM_CONF="$here/slurm.conf"
    mungekey -c -k /run/key
    munged -f --key-file /run/key --socket /run/munge.socket --pid-file /run/munge.pid --seed-file /run/seed --log-file munge.log --origin 127.0.0.1
    slurmctld -D -i >ctld.log 2>&1 &
    for n in 1 2; do slurmd -D -N n$n >n$n.log 2>&1 & done
    until_it_works srun --immediate -N2 true
fi </dev/null
echo ready
read -r _
