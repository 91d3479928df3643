import { usd } from '@offshoot/contracts';
import { InvalidArgumentError, Option, type Command } from 'commander';

const YEAR_SECONDS = 365 * 24 * 3600;

export const jsonFlag = () => new Option('--json', 'print the result as JSON');

export interface ProjectFlag {
  project?: string;
}

export const projectFlag = () =>
  new Option('--project <NAME>', "the project (default: the key's own)");

/** A flag may be repeated, or hold several values joined by commas. */
export const list = (text: string, earlier: string[] = []) => [
  ...earlier,
  ...text.split(',').map((each) => each.trim()),
];

/** For values that may hold a comma. */
export const repeated = (text: string, earlier: string[] = []) => [...earlier, text];

export function dollars(text: string): string {
  const amount = text.replace(/^\$/, '');
  if (usd.safeParse(amount).success) return amount;
  throw new InvalidArgumentError('It must be dollars, such as 12.50.');
}

export const wholeNumber = (min: number, max: number) => (text: string) => {
  if (/^\d+$/.test(text) && Number(text) >= min && Number(text) <= max) return Number(text);
  throw new InvalidArgumentError(`It must be a whole number from ${min} to ${max}.`);
};

export interface SizeFlags {
  cpus?: number;
  memory?: number;
  disk?: number;
}

export const addSizeFlags = (command: Command) =>
  command
    .option('--cpus <N>', "virtual CPUs (default: the template's, or 1)", wholeNumber(1, 32))
    .option(
      '--memory <MIB>',
      "memory in MiB (default: the template's, or 512)",
      wholeNumber(128, 262_144),
    )
    .option(
      '--disk <MIB>',
      "disk in MiB (default: the template's, or 8192)",
      wholeNumber(64, 1024 * 1024),
    );

export const sizesOf = ({ cpus, memory, disk }: SizeFlags) => ({
  vcpus: cpus,
  memoryMib: memory,
  diskMib: disk,
});

/** Seconds, as milliseconds. */
export function seconds(text: string): number {
  const ms = Math.round(Number(text) * 1000);
  if (/^(\d+\.?\d*|\.\d+)$/.test(text) && ms >= 1 && ms <= YEAR_SECONDS * 1000) return ms;
  throw new InvalidArgumentError(`It must be a number of seconds from 0.001 to ${YEAR_SECONDS}.`);
}

/** A sandbox's timeout. Commander cannot hold null, which is how the API says `none`. */
export type Lifetime = number | 'none';
export const lifetime = (text: string): Lifetime => (text === 'none' ? text : seconds(text));
export const lifetimeMs = <T extends Lifetime | undefined>(value: T) =>
  (value === 'none' ? null : value) as Exclude<T, 'none'> | null;

export type Pairs = Record<string, string>;

/** Collects a repeated `NAME=VALUE`. A bare name takes its value from `fallback`, if given. */
export const pairs =
  (fallback?: NodeJS.ProcessEnv) =>
  (text: string, earlier: Pairs = {}): Pairs => {
    const split = text.indexOf('=');
    if (split > 0) return { ...earlier, [text.slice(0, split)]: text.slice(split + 1) };
    const value = fallback && Object.hasOwn(fallback, text) ? fallback[text] : undefined;
    if (value !== undefined) return { ...earlier, [text]: value };
    const other = fallback ? ', or the name of a variable that is set' : '';
    throw new InvalidArgumentError(`It must be NAME=VALUE${other}.`);
  };
