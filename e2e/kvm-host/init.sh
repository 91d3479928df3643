#!/bin/busybox sh
# PID 1 of the emulated KVM host. `job` defines checkout, run_job and shared_under_tmp.
set -eu
/bin/busybox --install -s /bin
mount -t devtmpfs devtmpfs /dev
exec </dev/null >/dev/console 2>&1
mkdir -p /proc /sys /lower /upper /root
mount -t proc proc /proc
mount -t sysfs sysfs /sys
for module in /modules/*; do insmod "$module"; done
. /job

mount -t virtiofs -o ro share /lower
mount -t tmpfs -o mode=0755 tmpfs /upper
mkdir /upper/files /upper/work
mount -t overlay -o lowerdir=/lower,upperdir=/upper/files,workdir=/upper/work overlay /root
cd /root
mkdir -p dev proc sys run tmp root var/tmp /scratch
chmod 1777 var/tmp
ln -s /run var/run

# The overlay opens files with O_NOATIME, which an ordinary user's virtiofsd may not do to root's.
# So the system's folders go around it, read-only. A checkout inside one stays writable.
mkdir /checkout
mount --bind "/root$checkout" /checkout
for dir in usr etc opt bin sbin lib lib64; do
  [ -L $dir ] || [ ! -d $dir ] || mount --bind /lower/$dir $dir
done
mount --move /checkout "/root$checkout"

mount -t ext4 -o noatime,noinit_itable /dev/vda /scratch
chmod 1777 /scratch
shared_under_tmp | while IFS= read -r name; do
  if [ -d "tmp/$name" ]; then mkdir "/scratch/$name"; else touch "/scratch/$name"; fi
  mount --rbind "tmp/$name" "/scratch/$name"
done
mount --move /scratch tmp
mount -t tmpfs -o mode=0755 tmpfs run
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir /dev/pts /dev/shm
mount -t devpts -o ptmxmode=0666 devpts /dev/pts
mount -t tmpfs tmpfs /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
chmod 0666 /dev/fuse /dev/net/tun
hostname kvm-host
ip link set lo up
for dir in dev proc sys; do mount --move "/$dir" "$dir"; done

# pivot_root, which both VMMs' jails use, does not work from the initramfs.
cp /job /supervise.sh run/
exec switch_root /root /bin/sh /run/supervise.sh
