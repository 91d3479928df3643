import { InvalidArgumentError } from 'commander';

/** Parses an option's whole number. */
export const positive = (most: number) => (text: string) => {
  if (/^[1-9]\d*$/.test(text) && Number(text) <= most) return Number(text);
  throw new InvalidArgumentError(`It must be a whole number from 1 to ${most}.`);
};
