import { readFileSync } from 'node:fs';
import * as z from 'zod';

/** Reads and validates a JSON file. The error names the file and what is wrong with it. */
export function readJsonFile<T>(path: string, schema: z.ZodType<T>): T {
  let value: unknown;
  try {
    value = JSON.parse(readFileSync(path, 'utf8').replace(/^\uFEFF/, ''));
  } catch (cause) {
    const { code, message } = cause as NodeJS.ErrnoException;
    const fault = code === 'ENOENT' ? 'is missing' : `cannot be read (${message})`;
    throw new Error(`${path} ${fault}`, { cause });
  }
  const parsed = schema.safeParse(value);
  if (parsed.success) return parsed.data;
  const faults = parsed.error.issues.map((issue) =>
    [issue.path.join('.'), issue.message].filter(Boolean).join(': '),
  );
  throw new Error(`${path} is not valid (${faults.join('; ')})`, { cause: parsed.error });
}
