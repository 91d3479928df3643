import * as z from 'zod';

const DIGITS = 12;

/** Money is counted in whole picodollars, and shown as dollars in decimal text. */
export type Picodollars = bigint;

export const usd = z
  .string('must be dollars as text, such as "12.50"')
  .regex(/^\d{1,9}(\.\d{1,12})?$/, 'must be dollars as text, such as "12.50"');

export function parseUsd(text: string): Picodollars {
  const [whole = '', fraction = ''] = text.split('.');
  return BigInt(whole + fraction.padEnd(DIGITS, '0'));
}

/** Exact, with no exponent and no zeros at the end. */
export function formatUsd(amount: Picodollars): string {
  const digits = amount.toString().padStart(DIGITS + 1, '0');
  const fraction = digits.slice(-DIGITS).replace(/0+$/, '');
  return digits.slice(0, -DIGITS) + (fraction && `.${fraction}`);
}
