#!/bin/bash
# lab.sh COMMAND...: runs COMMAND on "head", beside two hosts, box1 and box2, that each run a real
# sshd and slurmd. It all lives in new PID, mount and network namespaces with no way out, and ends
# with COMMAND. It needs root. With LAB_RELEASE=trixie, it runs Debian 13's sshd and Slurm.
# tests/README.md says what is in it.
set -eu
PATH=$PATH:/usr/sbin:/sbin
self=$(realpath "$0")

# lab.sh --boot BOX, inside the lab: starts a host, also one that has been killed.
if [ "${1:-}" = --boot ]; then
    box=$2
    nsenter --net="/run/netns/$box" unshare --pid --uts --fork --kill-child --mount-proc bash -c "
        hostname $box; mount --bind $LAB/disks/$box $LAB/disk
        /usr/sbin/sshd -f $LAB/sshd_config -E $LAB/sshd-$box.log; slurmd -N $box
        sleep infinity & wait" </dev/null >/dev/null 2>&1 &
    echo $! >"$LAB/$box.pid"
    exit
fi

if [ -z "${LAB:-}" ]; then
    lab=$(mktemp -d) status=0
    chmod 755 "$lab"
    env -i "LAB=$lab" "LAB_RELEASE=${LAB_RELEASE:-}" "HOME=$lab/shared/home" "PATH=$PATH" LANG=C.UTF-8 \
        unshare --net --pid --uts --fork --kill-child --mount-proc "$self" "$@" || status=$?
    rm -rf "$lab"
    exit $status
fi

# On top, because another release brings the newer libraries that it needs, libc among them.
unpacked=$(realpath "$(dirname "$self")/../../.tools/cluster${LAB_RELEASE:+-$LAB_RELEASE}")
mount -t overlay none -o "lowerdir=$unpacked/usr:/usr" /usr

hostname head
mount -t tmpfs none /run
mkdir -p /run/{netns,sshd,munge} "$LAB"/{shared/home,slurm,disk,etc,etc.work}
mount -t overlay none -o "lowerdir=/etc,upperdir=$LAB/etc,workdir=$LAB/etc.work" /etc
printf '127.0.0.1 localhost\n10.9.0.254 head\n10.9.0.1 box1\n10.9.0.2 box2\n' >/etc/hosts
printf '%s: files\n' passwd group shadow hosts >/etc/nsswitch.conf # No name server is ever asked.
# No log-in may reach root's real home.
awk -F: -v OFS=: -v home="$LAB/shared/home" '$3 == 0 { $6 = home } $1 != "sshd"' /etc/passwd >"$LAB/passwd"
echo 'sshd:x:990:65534::/run/sshd:/usr/sbin/nologin' | cat "$LAB/passwd" - >/etc/passwd
ip link set lo up
ip link add lan type bridge
ip addr add 10.9.0.254/24 dev lan
ip link set lan up

ssh-keygen -q -t ed25519 -N '' -f "$LAB/host_key"
ssh-keygen -q -t ed25519 -N '' -f "$LAB/user_key"
echo "box1,box2 $(cat "$LAB/host_key.pub")" >"$LAB/known_hosts"
mkdir -p /etc/ssh
cat >/etc/ssh/ssh_config <<END
IdentityFile $LAB/user_key
UserKnownHostsFile $LAB/known_hosts
IdentitiesOnly yes
END
cat >"$LAB/sshd_config" <<END
HostKey $LAB/host_key
AuthorizedKeysFile $LAB/user_key.pub
StrictModes no
PidFile none
SetEnv HOME=$LAB/disk/home PATH=$PATH
END

head -c 1024 /dev/urandom >"$LAB/munge.key"
chmod 400 "$LAB/munge.key"
munged --force --key-file "$LAB/munge.key" --log-file "$LAB/munge.log" --seed-file "$LAB/munge.seed" 2>/dev/null
export SLURM_CONF=$LAB/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=lab
SlurmctldHost=head
SlurmUser=root
StateSaveLocation=$LAB/slurm
SlurmdSpoolDir=$LAB/slurm/%n
SlurmctldLogFile=$LAB/slurmctld.log
SlurmctldPidFile=$LAB/slurmctld.pid
SlurmdLogFile=$LAB/slurmd-%n.log
SlurmdPidFile=/run/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
KillWait=5
ReturnToService=2
NodeName=box[1-2] CPUs=2 RealMemory=4000
PartitionName=agents Nodes=ALL Default=YES State=UP
END
slurmctld

for n in 1 2; do
    box=box$n
    ip netns add $box
    ip link add $box type veth peer name eth0 netns $box
    ip link set $box master lan up
    ip -n $box addr add 10.9.0.$n/24 dev eth0
    ip -n $box link set eth0 up
    ip -n $box link set lo up
    mkdir -p "$LAB/disks/$box/home"
    "$self" --boot $box
done

for _ in $(seq 300); do
    if [ "$(sinfo -h -t idle -o %D 2>/dev/null)" = 2 ]; then
        "$@"
        exit
    fi
    sleep 0.1
done
echo "The lab did not come up." >&2
tail -n 5 "$LAB"/*.log >&2
exit 1
