#!/bin/sh
# Runs vm-host in a container, under an init. Guests outlive vm-host but not the container, so a
# vm-host that crashes is started again here, and adopts them. SIGTERM has it pause them first.
set -eu
CGROUPS=/sys/fs/cgroup
EXIT_UNUSABLE=78
READY_WAIT_SECONDS=30

# Each VM gets a cgroup, and Docker mounts the container's own read-only.
awk '$3 ~ /^cgroup2?$/ && $4 ~ /^ro,/ { print $2 }' /proc/mounts | while read -r point; do
  mount -o remount,bind,rw "$point"
done
# So it does the network's settings, which are each namespace's own.
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,rw /proc/sys/net
# On v2, a group that hands controllers down may hold no process. Only the machine's root group,
# which has no type, is exempt.
if [ -e $CGROUPS/cgroup.type ]; then
  mkdir -p $CGROUPS/main
  # A health check may enter the group at any moment, until it hands them down.
  for _ in 1 2 3 4 5; do
    for pid in $(cat $CGROUPS/cgroup.procs); do
      # It may have ended meanwhile.
      echo "$pid" 2>/dev/null >$CGROUPS/main/cgroup.procs || true
    done
    ! echo '+cpu +memory +pids' >$CGROUPS/cgroup.subtree_control || break
  done
fi

is_ready() {
  curl --fail --silent --insecure --noproxy '*' --max-time 2 --output /dev/null \
    "http${OFFSHOOT_TLS_CERT:+s}://127.0.0.1:${OFFSHOOT_PORT:-0}/readyz"
}
is_alive() { kill -0 "$child" 2>/dev/null; }

stopping=false
trap 'stopping=true' TERM INT
while :; do
  node "${0%/*}/../../dist/vm-host.js" &
  child=$!
  # A signal ends `wait`, but one that came just before it would be missed.
  while is_alive && ! $stopping; do sleep 1 & wait $! || true; done

  asked=false
  if is_alive; then
    # A vm-host that is still starting would end at once, and its guests with the container.
    for _ in $(seq $READY_WAIT_SECONDS); do is_alive && ! is_ready || break; sleep 1; done
    ! kill -TERM "$child" || asked=true
  fi
  status=0
  until wait "$child"; do
    status=$?
    is_alive || break
    status=0
  done
  if $asked || [ $status = 0 ] || [ $status = $EXIT_UNUSABLE ]; then exit $status; fi
  if $stopping && ${retried:-false}; then exit $status; fi
  retried=$stopping
  echo "vm-host ended with status $status; starting it again" >&2
  sleep 1
done
