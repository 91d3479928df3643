#!/bin/sh
# Usage: with-settings.sh COMMAND...
# Runs a command with the settings that init.sh left for this container. A variable that the
# container has already wins, even an empty one.
set -eu
for file in /etc/offshoot/*/*env; do
  [ -e "$file" ] || {
    echo 'the cluster has no settings yet: run `docker compose up` first' >&2
    exit 78
  }
  while IFS= read -r line; do
    printenv "${line%%=*}" >/dev/null || export "$line"
  done <"$file"
done
exec "$@"
