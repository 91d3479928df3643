import { parseCidr, type Range } from '@offshoot/contracts';

/** Every guest's own, and its router's. The agent sets the same two. From RFC 7335. */
export const GUEST = '192.0.0.2';
export const ROUTER = '192.0.0.1';
/** A restored guest remembers it. */
export const ROUTER_MAC = '06:00:00:00:00:01';

/** Between the slots and the host. Reserved space, so that it clashes with no real network. */
export const SLOTS = '240.111.0.0/16';
export const HOST = '240.111.0.1';
export const slotAddress = (number: number) => `240.111.${number >> 8}.${number & 255}`;

/** A slot's link to the host: its name at each end. */
export const UPLINK = 'uplink';
export const LINK_PREFIX = 'offshoot';
export const linkName = (number: number) => LINK_PREFIX + number.toString(16).padStart(4, '0');

export const rangesOf = (texts: readonly string[]): Range[] =>
  texts.flatMap((text) => parseCidr(text) ?? []);

/** An operator may open parts of these. */
export const PRIVATE = rangesOf([
  '10.0.0.0/8',
  '100.64.0.0/10',
  '172.16.0.0/12',
  '192.168.0.0/16',
  '198.18.0.0/15',
]);
/** The last is the metadata service of one cloud, which is not link-local. */
export const NEVER = rangesOf([
  '0.0.0.0/8',
  '127.0.0.0/8',
  '169.254.0.0/16',
  '192.0.0.0/24',
  '224.0.0.0/3',
  '168.63.129.16',
]);

export const dotted = (address: number) =>
  [24, 16, 8, 0].map((shift) => (address >>> shift) & 255).join('.');
