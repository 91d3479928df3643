#!/bin/sh
# `npm run setup` and `offshoot setup`. This does only what must precede Node modules, then hands over to main.ts.
set -eu
cd "$(dirname "$0")/../.."
# stdout belongs to the command that set-up precedes.
exec >&2

say() { printf 'set-up: %s\n' "$*"; }
die() {
  say "$*"
  exit 1
}

# An installed package is built already.
has_source=false
[ ! -d libs ] || has_source=true
for_running=true
for_tests=false
for_bench=false
previous=
for argument; do
  case $previous/$argument in
  --template/*) ;;
  */--tests) for_tests=true ;;
  */--package) for_running=false ;;
  */--bench) for_bench=true ;;
  */--firecracker | */--compose | */--deploy | */--template) ;;
  *) die "unknown option $argument (the options are --tests, --bench, --firecracker, --compose, --deploy and --template NAME)" ;;
  esac
  previous=$argument
done

[ "$(uname -sm)" = 'Linux x86_64' ] || die "Offshoot needs x86-64 Linux, and this is $(uname -sm)"
node_version=$(node --version 2>/dev/null) || die 'Node.js 20.19 or newer is missing'
printf 'v20.19.0\n%s\n' "$node_version" | sort --version-sort --check=quiet ||
  die "Offshoot needs Node.js 20.19 or newer, and this is $node_version"

# One set-up at a time in a checkout. Without flock yet, apt's own lock has to do.
if command -v flock >/dev/null; then
  exec 9<deploy/setup/bootstrap.sh
  flock --nonblock 9 || {
    say 'waiting for another set-up in this checkout'
    flock 9
  }
fi

. deploy/setup/packages.sh
if ! $has_source; then
  ensure_packages
  exec node dist/setup.js "$@"
fi
. deploy/setup/rust.sh

# npm writes its own copy of the lock file last, so an interrupted install has none.
npm_pid=
if [ ! -e node_modules/.package-lock.json ] || [ ! -e node_modules/tsx ] ||
  [ package-lock.json -nt node_modules/.package-lock.json ]; then
  say 'installing npm packages'
  INIT_CWD=$PWD npm ci --include=dev --no-progress --loglevel=error 9<&- &
  npm_pid=$!
fi

# A subshell, so that npm is waited for whatever happens here.
set +e
(
  set -e
  ensure_packages
  ensure_rust
)
status=$?
set -e
[ -z "$npm_pid" ] || wait "$npm_pid" || die 'npm ci failed'
[ $status = 0 ] || die "installing system packages or Rust failed, with status $status"

. deploy/setup/rust-path.sh
$for_running || exec node --import tsx deploy/package/main.ts
exec node --import tsx deploy/setup/main.ts "$@"
