# Usage: sh assemble.sh RECIPE SETTINGS TREE.tar.zst... >CHANGES.tar
# Follows a recipe on top of the trees, and prints what it changed as a layer's tar.
# It runs as root in mount and process namespaces of its own, and works in memory, so nothing of it
# outlives a failure.
set -eu
recipe=$1 settings=$2
shift 2
exec 3>&1 >&2
umask 022
# Node raises this limit, and apt closes every number up to it.
ulimit -S -n 1024
export LC_ALL=C

step() { echo "assemble: $*"; }

work=$settings/work
mkdir "$work"
mount -t tmpfs -o size=8g,nr_inodes=1m,mode=755 assembly "$work"
root=$work/root
mkdir "$root" "$work/tmp" "$work/tmp/.settings"
chmod 1777 "$work/tmp"
find "$settings" -maxdepth 1 -type f -exec cp -t "$work/tmp/.settings" {} +
cp -R "$recipe" "$work/tmp/.recipe"

# Runs shell text in the new system. Packages bring scripts of their own, so it sees no other file
# of this machine, and has only the capabilities that installing takes.
inside() {
  env -i PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root LANG=C.UTF-8 \
    DEBIAN_FRONTEND=noninteractive PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PIP_ROOT_USER_ACTION=ignore npm_config_cache=/tmp/.npm npm_config_update_notifier=false \
    bwrap --bind "$root" / --bind "$work/tmp" /tmp --proc /proc --dev /dev --chdir / \
    --ro-bind-try /etc/resolv.conf /etc/resolv.conf --ro-bind-try /etc/hosts /etc/hosts \
    --unshare-pid --unshare-ipc --unshare-uts --hostname localhost --new-session --cap-drop ALL \
    --cap-add CAP_CHOWN --cap-add CAP_DAC_OVERRIDE --cap-add CAP_FOWNER --cap-add CAP_FSETID \
    --cap-add CAP_SETUID --cap-add CAP_SETGID --cap-add CAP_SETFCAP --cap-add CAP_KILL \
    sh -euc ". /tmp/.settings/env; $1" 3>&-
}

# Any change to a file moves its change time.
list() { find . -mindepth 1 -printf "$1\\0" | sort -z; }
only_in_second() { comm -z -13 "$work/$1" "$work/$2"; }

step 'unpack the layers below'
cd "$root"
for tree; do
  tar --extract --zstd --file "$tree" --numeric-owner --same-owner --same-permissions \
    --xattrs --xattrs-include='*'
  find . -name '.wh.*' -print0 >"$work/whiteouts"
  sed -z 'p; s,/\.wh\.\([^/]*\)$,/\1,' "$work/whiteouts" | xargs -0 rm -rf
done
list %p >"$work/names-before"
list '%C@ %p' >"$work/times-before"

if [ -e "$recipe/packages.txt" ]; then
  step "install Debian's packages"
  inside 'printf "#!/bin/sh\nexit 101\n" >/usr/sbin/policy-rc.d
    chmod 755 /usr/sbin/policy-rc.d
    apt-get --quiet --error-on=any -o Acquire::Languages=none update
    apt-get --quiet --yes --no-install-recommends -o Dpkg::Use-Pty=0 install \
      $(sed "s/#.*//" /tmp/.recipe/packages.txt)
    rm /usr/sbin/policy-rc.d'
fi

if [ -d "$recipe/files" ]; then
  inside 'cd /tmp/.recipe/files
    find . -mindepth 1 -type d -exec sh -c "cd / && mkdir -p \"\$@\"" - {} +
    find . -type f | while IFS= read -r file; do
      mode=644
      [ "$(head -c 2 "$file" | tr -d "\\0")" != "#!" ] || mode=755
      install -T -m $mode "$file" "/$file"
    done'
fi

if [ -e "$recipe/customize.sh" ]; then
  step 'run customize.sh'
  inside 'sh -eu /tmp/.recipe/customize.sh'
fi

step 'gather the changes'
inside 'find /var/lib/apt/lists /var/cache/apt /var/log -type f ! -name lock -delete
  rm -f /var/cache/debconf/*-old /var/lib/dpkg/*-old'
list %p >"$work/names-after"
# What is gone gets a whiteout, unless its folder is gone too.
only_in_second names-after names-before | xargs -0 sh -euc 'for path; do
  folder=${path%/*}
  [ ! -d "$folder" ] || [ "$(realpath "$folder")" != "$(pwd -P)${folder#.}" ] ||
    : >"$folder/.wh.${path##*/}"
done' -
list '%C@ %p' >"$work/times-after"
only_in_second times-before times-after | cut -z -d ' ' -f 2- | sort -z >"$work/changed"
tar --create --format=posix --pax-option=delete=atime,delete=ctime --numeric-owner --xattrs \
  --xattrs-include='*' --no-recursion --null --files-from "$work/changed" >&3
