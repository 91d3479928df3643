#!/bin/sh
# Usage: in-pod.sh COMMAND...
# Runs a service under the name that the cluster's DNS has for this pod, which its certificate covers.
set -eu
dashed() { echo "$1" | sed 's/[.:]/-/g'; }
export OFFSHOOT_ADVERTISE_HOST="$(dashed "$POD_IP").$POD_NAMESPACE.pod.cluster.local"
[ -z "${NODE_NAME:-}" ] || export OFFSHOOT_NODE_ID="$(dashed "$NODE_NAME")"
exec "$@"
