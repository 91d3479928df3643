# Usage: sh docker-root.sh OUT.tar
# Assembles Debian 12 with its Docker, as a plain tar. Needs root, or user namespaces.
set -eu
out=$1

# mmdebstrap reads none of the machine's settings that say how to reach the archive.
eval "$(apt-config shell proxy Acquire::http::Proxy valid Acquire::Check-Valid-Until dated Acquire::Check-Date)"
case ${proxy:-} in *://*) export http_proxy="$proxy" ;; esac

# apt closes every descriptor number up to the limit, which Node raises.
nice -n 15 prlimit --nofile=1024: mmdebstrap --variant=essential --format=tar \
  --aptopt='Acquire::Retries "3"' \
  --aptopt="Acquire::Check-Valid-Until \"${valid:-true}\"" \
  --aptopt="Acquire::Check-Date \"${dated:-true}\"" \
  --dpkgopt='path-exclude=/usr/share/doc/*' \
  --dpkgopt='path-exclude=/usr/share/locale/*' \
  --dpkgopt='path-exclude=/usr/share/man/*' \
  --dpkgopt='path-include=/usr/share/man/man[1-9]' \
  --include=busybox-static,docker.io,fuse3,iproute2,kmod,mount,nftables,procps \
  --customize-hook='rm "$1/etc/hostname" "$1/etc/resolv.conf"' \
  bookworm - >"$out"
