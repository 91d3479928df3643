# Sourced by bootstrap.sh: finds and installs the system packages of packages.txt.

DAEMONS='nats-server redis-server docker-registry'
apt_updated=false

# Whether any of these programs or files exists. An ordinary user's PATH lacks the sbin folders.
found() {
  for probe; do
    case $probe in
    /*) [ ! -e "$probe" ] || return 0 ;;
    *) ! PATH=$PATH:/usr/sbin:/sbin command -v "$probe" >/dev/null || return 0 ;;
    esac
  done
  return 1
}

# Sets `missing` to the names of the packages that are needed and not found.
find_missing() {
  missing=
  uid=$(id -u)
  while read -r needed_by package probes; do
    case $needed_by in
    all) $for_running || continue ;;
    build) $has_source || continue ;;
    tests) $for_tests || continue ;;
    bench) ${for_bench:-false} || continue ;;
    non-root) [ "$uid" != 0 ] && $for_running || continue ;;
    *) continue ;;
    esac
    found $probes || missing="${missing:+$missing }$package"
  done <deploy/setup/packages.txt
}

os_field() { sed -n "s/^$1=//p" /etc/os-release 2>/dev/null | tr -d '"'; }

has_apt() {
  case " $(os_field ID) $(os_field ID_LIKE) " in
  *' debian '* | *' ubuntu '*) return 0 ;;
  *) return 1 ;;
  esac
}

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Says what is about to be installed, and makes sure that apt can do it.
prepare_apt() {
  has_apt || die "missing, by their Debian names: $*. Install them and run this again"
  if [ "$(id -u)" = 0 ]; then
    say "installing with apt: $*"
  else
    found sudo || die "missing: $*. There is no sudo here, so have root install them with apt"
    say "using sudo, because only root can install system packages: $*"
    sudo true || die "sudo was refused. Have root install these with apt: $*"
  fi
  # One dead third-party source fails the update, yet the packages may install all the same.
  $apt_updated || as_root apt-get -qq update || say 'apt-get update failed; trying the old lists'
  apt_updated=true
}

available() { LC_ALL=C apt-cache policy "$1" | grep -q 'Candidate: [0-9]'; }

apt_install() {
  apt_log=$(mktemp)
  if ! as_root env DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 apt-get install --yes \
    --no-install-recommends --no-remove -o DPkg::Lock::Timeout=600 "$@" >"$apt_log" 2>&1; then
    tail -n 30 "$apt_log"
    die "apt could not install $*. Its whole output is in $apt_log"
  fi
  rm "$apt_log"
}

# Offshoot and its tests run their own servers, but their packages start and enable system daemons.
install_without_daemons() (
  policy=/usr/sbin/policy-rc.d
  new_daemons=
  for daemon in $DAEMONS; do found "$daemon" || new_daemons="$new_daemons $daemon"; done
  if [ -n "$new_daemons" ] && [ ! -e $policy ]; then
    trap 'as_root rm -f $policy' EXIT
    trap 'exit 1' HUP INT TERM
    printf '#!/bin/sh\ncase "$*" in *nats-server* | *redis-server* | *docker-registry*) exit 101 ;; esac\n' |
      as_root install -m 0755 /dev/stdin $policy
  fi
  apt_install "$@"
  for daemon in $new_daemons; do
    # The machine's own policy-rc.d may have let it start.
    if [ -d /run/systemd/system ]; then
      as_root systemctl --quiet disable --now "$daemon"
    elif [ -e "/etc/init.d/$daemon" ]; then
      # Some of these scripts fail when there is nothing to stop.
      as_root "/etc/init.d/$daemon" stop >/dev/null || true
      as_root update-rc.d "$daemon" disable
    fi
    # This also works where systemd is installed but is not running now.
    as_root env DPKG_MAINTSCRIPT_PACKAGE="$daemon" deb-systemd-helper disable "$daemon.service"
  done
)

# Usage: borrow_packages OWN_SUITE NEWER_SUITE COMPONENT PACKAGE...
# Installs packages of a newer release, from the machine's own mirror and with its signatures
# checked. The machine's apt sources stay as they are.
borrow_packages() (
  mirror=$(apt-get indextargets --format '$(REPO_URI)' "Release: $1" | head -n 1)
  [ -n "$mirror" ] || die "apt has no source for $1"
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  chmod 0755 "$work"
  mkdir -p "$work/lists/partial"
  echo "deb $mirror $2 $3" >"$work/sources.list"
  shift 3
  cd "$work"
  for command in update "download $*"; do
    apt-get -qq -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=- \
      -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work" -o APT::Sandbox::User=root $command
  done
  install_without_daemons "$work"/*.deb
)

# Ubuntu 22.04 has no nats-server, and its copy of Debian's keys is older than Debian 12.
complete_jammy() {
  borrowed=
  found nats-server || borrowed=nats-server
  keyring=$(dpkg-query --show --showformat '${Version}' debian-archive-keyring 2>/dev/null || true)
  dpkg --compare-versions "${keyring:-0}" ge 2023 || borrowed="$borrowed debian-archive-keyring"
  [ -n "$borrowed" ] || return 0
  prepare_apt $borrowed '(from Ubuntu 24.04)'
  borrow_packages jammy noble universe $borrowed
}

ensure_packages() {
  [ "$(os_field UBUNTU_CODENAME)" != jammy ] || complete_jammy
  find_missing
  [ -n "$missing" ] || return 0
  prepare_apt $missing
  names=
  for package in $missing; do
    [ "$package" != virtiofsd ] || available virtiofsd || package=qemu-system-common
    [ "$package" != chromium ] || available chromium || package=chromium-browser
    names="$names $package"
  done
  install_without_daemons $names
  find_missing
  [ -z "$missing" ] || die "apt ended well, yet these are still missing: $missing"
}
