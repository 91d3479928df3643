import { isIP } from 'node:net';
import { token } from '@offshoot/contracts';
import { listOf, networkSettings, secret, wholeNumber } from '@offshoot/service';
import * as z from 'zod';

const oneOf = <const Values extends [string, ...string[]]>(values: Values) =>
  z.string().toLowerCase().pipe(z.enum(values));

const dnsServer = z
  .string()
  .refine(
    (text) => isIP(text) !== 0 || /^[\d.]+:\d{1,5}$/.test(text),
    'must be ADDRESS or ADDRESS:PORT',
  );

export const settings = z.object({
  OFFSHOOT_NODE_ID: token,
  /** Layers and snapshots live here, so it must outlast a reboot. */
  OFFSHOOT_NODE_DIR: z.string(),
  OFFSHOOT_CLUSTER_TOKEN: secret,
  OFFSHOOT_VMM: oneOf(['auto', 'firecracker', 'qemu']).default('auto'),
  OFFSHOOT_FRONT_END: oneOf(['auto', 'ublk', 'fuse']).default('auto'),
  /** With `auto`, a node that cannot give its guests a network runs them without. */
  OFFSHOOT_NETWORK: oneOf(['auto', 'on', 'off']).default('auto'),
  ...networkSettings,
  OFFSHOOT_DNS_SERVERS: listOf(dnsServer).optional(),
  /** Between two samples of each sandbox's metrics. */
  OFFSHOOT_SAMPLE_MS: wholeNumber(100, 3600_000).default(10_000),
  /** Empty VMM processes kept ready, for each of the two sizes of guest that were used last. Setting it ends what is made ahead by demand. */
  OFFSHOOT_POOL_SIZE: wholeNumber(0, 1000).optional(),
  /** The most guests that wait, restored and warm, for a create. */
  OFFSHOOT_WARM_POOL_SIZE: wholeNumber(0, 1000).optional(),
  /** Whether quiet guests drop their file cache. */
  OFFSHOOT_TRIM: oneOf(['on', 'off']).default('on'),
  /** The disk space for blocks of images and boot snapshots, which can all be fetched again. */
  OFFSHOOT_NODE_CACHE_MIB: wholeNumber(16, 2 ** 30).default(20_480),
  OFFSHOOT_MAX_SANDBOXES: wholeNumber(1, 100_000).default(1000),
  /** With less than this free, the node drops its copies of snapshots that are stored. */
  OFFSHOOT_RESERVED_DISK_MIB: wholeNumber(0, 2 ** 30).default(10_240),
  /** With no vm-host for this long, the node's guests, its blockd and its warden end. */
  OFFSHOOT_ADOPTION_MS: wholeNumber(1000, 7 * 24 * 3600_000).default(3600_000),
  /** With less than this available, idle sandboxes are parked. By default a tenth of all memory. */
  OFFSHOOT_PARK_BELOW_MIB: wholeNumber(0, 2 ** 30).optional(),
  /** No guest starts while the machine has less than this available. */
  OFFSHOOT_RESERVED_MEMORY_MIB: wholeNumber(0, 2 ** 30).default(256),
});
