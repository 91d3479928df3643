// The machines and their wire protocols without a driver, for the benchmark's floor.
export { TAP } from './driver';
export { FirecrackerApi } from './firecracker/api';
export { AGENT_PORT, FILES, SPARE_BYTES, SPARES, machineResources } from './firecracker/machine';
export { requestPort } from './firecracker/vsock';
export { AGENT_FD, QEMU_COMMAND, QMP_FD, qemuArguments, STATE_FD } from './qemu/command-line';
export { Qmp } from './qemu/qmp';
