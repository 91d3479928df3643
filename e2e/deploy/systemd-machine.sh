#!/bin/sh
# Usage: systemd-machine.sh DIR NAME
# The first process of new namespaces. It makes them look like a fresh host, with DIR/opt as
# /opt/offshoot and the units of DIR/etc, and becomes systemd. That finds none of this machine's
# units, and keeps its state in DIR and in cgroups called NAME.
set -eu
[ $$ = 1 ] || { echo 'run this in namespaces of its own' >&2; exit 1; }
dir=$1

mount -t tmpfs -o mode=755 tmpfs /run
# systemd makes this folder read-only, so it must not be the machine's.
mkdir /run/cgroup
mount -t tmpfs -o mode=755 tmpfs /run/cgroup
# Each hierarchy's new root lies inside our own group, so limits that are set on us still hold.
while IFS=: read -r _ controllers own; do
  point=/sys/fs/cgroup/${controllers#name=}
  [ -n "$controllers" ] || [ ! -d ${point}unified ] || point=${point}unified
  group=$point$own/$2
  mkdir "$group"
  echo "$group" >>"$dir/cgroups"
  if [ "$controllers" = cpuset ]; then
    for file in cpuset.cpus cpuset.mems; do cat "$point$own/$file" >"$group/$file"; done
  fi
  echo $$ >"$group/cgroup.procs"
  mkdir -p "/run${point#/sys/fs}"
  mount --bind "$group" "/run${point#/sys/fs}"
done <<EOF
$(cat /proc/self/cgroup)
EOF
mount --rbind /run/cgroup /sys/fs/cgroup

mkdir "$dir/work" "$dir/var" "$dir/var/lib" "$dir/var/log" "$dir/var/tmp"
mount -t overlay overlay -o "lowerdir=/etc,upperdir=$dir/etc,workdir=$dir/work" /etc
mount --bind "$dir/etc/systemd" /etc/systemd
mount --bind "$dir/var" /var
mount -t tmpfs tmpfs /opt
mkdir /opt/offshoot
mount --bind "$dir/opt" /opt/offshoot
mount -t tmpfs tmpfs /tmp
mount --bind -o ro /proc/sys /proc/sys
for device in /dev/console /dev/kmsg /dev/tty0; do
  [ ! -e $device ] || mount --bind /dev/null $device
done
mount --make-rshared /
echo localhost >/etc/hostname

exec unshare --cgroup env -i container=offshoot-test SYSTEMD_UNIT_PATH=/etc/systemd/system \
  SYSTEMD_GENERATOR_PATH=/etc/systemd/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/etc/systemd/none \
  /lib/systemd/systemd --unit=basic.target
