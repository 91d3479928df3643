import { isTemporary } from '@offshoot/durable-fs';

const KEY = /^\w[\w.-]*(\/\w[\w.-]*)*$/;

/** Every store has the same keys, so that one's objects can be copied into another. */
export const isKey = (key: string): boolean => KEY.test(key) && !isTemporary(key);

export function checkedKey(key: string): string {
  if (!isKey(key)) throw new Error(`${JSON.stringify(key)} is not a key`);
  return key;
}

/** The offset of a range's last byte. */
export function lastByteOf(offset: number, length: number): number {
  const last = offset + length - 1;
  if (!Number.isSafeInteger(last) || !Number.isInteger(offset) || offset < 0 || length < 1) {
    throw new RangeError(`${length} bytes at ${offset} are not a range`);
  }
  return last;
}
