import * as z from 'zod';

/** The most bytes that one message reads or writes of a file or of a command's input. */
export const MAX_CHUNK_BYTES = 512 * 1024;
/** The most bytes that one message holds of each of a command's two output streams. */
export const MAX_OUTPUT_BYTES = 256 * 1024;
export const MAX_WAIT_MS = 60_000;
const YEAR_MS = 365 * 24 * 3600_000;

/** Text that the guest passes to a system call. */
export const text = (maxLength: number) =>
  z
    .string()
    .max(maxLength)
    .refine((value) => !value.includes('\0'), 'must not hold a NUL character')
    .refine((value) => !/\p{Surrogate}/u.test(value), 'must not hold a lone surrogate');

/** What a caller gives to name something. One that names nothing is `not_found`, not invalid. */
export const reference = text(256).min(1);
/** Safe in a subject, a key and a file name. */
export const token = z.string().regex(/^[a-z0-9][a-z0-9-]{0,62}$/, 'must be a-z, 0-9 and "-"');
export const name = z
  .string()
  .regex(/^[A-Za-z0-9][\w.-]{0,62}$/, 'must be 1 to 63 letters, digits, ".", "_" or "-"');

/** A template's name, with an optional tag. No tag means `latest`. */
export const taggedName = z
  .string()
  .regex(
    /^[A-Za-z0-9][\w.-]{0,62}(:\w[\w.-]{0,127})?$/,
    'must be 1 to 63 letters, digits, ".", "_" or "-", and then perhaps ":" and a tag',
  );
/** A template's name or id, or an image reference. */
export const templateReference = text(512).min(1);
export const digest = z
  .string()
  .regex(/^sha256:[0-9a-f]{64}$/, 'must be "sha256:" and 64 hex digits');

export const count = z.int().nonnegative();
export const timestamp = z.iso.datetime();
export const durationMs = z.int().min(1).max(YEAR_MS);
export const waitMs = count.max(MAX_WAIT_MS).default(0);
export const guestPath = text(4096).min(1);
/** With no `.` or `..`. Slashes at its end are dropped. */
export const absolutePath = guestPath
  .overwrite((path) => path.replace(/(?<=.)\/+$/, ''))
  .regex(/^\/$|^(\/(?!\.\.?(\/|$))[^/]+)+$/, 'must be an absolute path with no "." or ".."');
export const guestUser = text(256).min(1);
export const guestPort = z.int().min(1).max(65_535);
export const encoding = z.enum(['utf8', 'base64']);

const within = (maxBytes: number) => (entries: object) =>
  new TextEncoder().encode(JSON.stringify(entries)).length <= maxBytes;

/** Parsing would drop this one name without a word. */
const textMap = (key: z.ZodString, value: z.ZodString, maxKib: number) =>
  z.preprocess(
    (input: Record<string, string>, context) => {
      if (typeof input === 'object' && input !== null && Object.hasOwn(input, '__proto__')) {
        context.addIssue({ code: 'custom', message: '"__proto__" cannot be a name' });
      }
      return input;
    },
    z.record(key, value).refine(within(maxKib * 1024), `must hold at most ${maxKib} KiB`),
  );

export const environment = textMap(
  text(1024).regex(/^[^=]+$/, 'must not be empty or hold "="'),
  text(128 * 1024),
  128,
);
export const labels = textMap(text(128).min(1), text(1024), 4);

export const shape = z.object({
  vcpus: z.int().min(1).max(32),
  memoryMib: z.int().min(128).max(262_144).multipleOf(2),
});
export type Shape = z.infer<typeof shape>;

export const diskMib = z
  .int()
  .min(64)
  .max(1024 * 1024);
/** The sizes that a caller may ask for. */
export const sizes = z.object({ ...shape.shape, diskMib }).partial();
export type Sizes = z.infer<typeof sizes>;

/** Refuses a field that `encoding` calls base64 but that is not, rather than skipping bytes. */
export const encodedIn =
  <Field extends string>(field: Field, encodingField: string) =>
  (request: Partial<Record<Field, string>>, context: z.RefinementCtx) => {
    const isBase64 = (request as Record<string, unknown>)[encodingField] === 'base64';
    if (isBase64 && !z.base64().safeParse(request[field] ?? '').success) {
      context.addIssue({ code: 'custom', path: [field], message: 'is not valid base64' });
    }
  };

export const nothing = z.object({});

export const withoutTag = (name: string) => name.replace(/:.*/, '');
