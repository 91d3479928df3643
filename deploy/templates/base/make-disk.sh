# Usage: fakeroot sh make-disk.sh ROOT.tar DISK SIZE_BYTES TREE.tar.zst
# Turns the bootstrapped system into a sparse ext4 image, without mounting anything. fakeroot
# carries owners, setuid bits and capabilities from tar to mke2fs.
set -eu
archive=$1 disk=$2 size_bytes=$3 tree=$4
recipe=$(dirname "$0")
root=$disk.root
umask 022

mkdir "$root"
tar --extract --file "$archive" --directory "$root" --numeric-owner --same-owner \
  --same-permissions --xattrs --xattrs-include='*' --exclude='./dev/*'

# Nothing of the build machine stays. The guest agent gives each sandbox its own identity.
rm -f "$root/etc/hostname" "$root/etc/resolv.conf" "$root/etc/machine-id" \
  "$root/etc/apt/apt.conf.d/99mmdebstrap" "$root"/var/cache/debconf/*-old "$root"/var/lib/dpkg/*-old
find "$root/var/log" -type f -delete
echo localhost >"$root/etc/hostname"
: >"$root/etc/resolv.conf"
: >"$root/etc/machine-id"
printf '127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n' >"$root/etc/hosts"

# The essential packages are unpacked before dpkg's exclusions apply.
find "$root/usr/share/doc" -type f ! -name copyright -delete
find "$root/usr/share/doc" -xtype l -delete
find "$root/usr/share/man" "$root/usr/share/info" "$root/usr/share/locale" ! -type d -delete

# A guest would otherwise zero the inode tables and the journal in the background, and every
# sandbox's first disk layer would hold those writes.
truncate --size "$size_bytes" "$disk"
MKE2FS_CONFIG=$recipe/mke2fs.conf mke2fs -q -t ext4 -L base -m 0 -d "$root" \
  -E lazy_itable_init=0,lazy_journal_init=0,root_owner=0:0 "$disk"
# Adding a layer needs its inode to be free, as it is in a converted image.
debugfs -w -R 'rmdir lost+found' "$disk"

# Recipes start from these files.
tar --create --use-compress-program='zstd -1' --file "$tree" --directory "$root" --numeric-owner \
  --xattrs --xattrs-include='*' .
rm -rf "$root"
