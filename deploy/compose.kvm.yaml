# For a host with KVM and ublk (`modprobe ublk_drv`), where nodes then run Firecracker:
#   docker compose -f compose.yaml -f compose.kvm.yaml up

x-node: &node
  environment:
    # So that a node says what is missing, and does not fall back on emulation.
    OFFSHOOT_VMM: firecracker
    OFFSHOOT_FRONT_END: ${OFFSHOOT_FRONT_END:-ublk}
  # The jailer sets limits.
  cap_add: [SYS_RESOURCE]
  # ublk's devices appear while the node runs, and the kernel picks their major number at boot.
  # So a node can open the host's devices: only its VMs' jails stand between them and a guest.
  volumes: ['/dev:/dev']
  device_cgroup_rules: ['c *:* rwm', 'b 259:* rwm']

services:
  node-1: *node
  node-2: *node
