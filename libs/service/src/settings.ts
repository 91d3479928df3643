import { cidr } from '@offshoot/contracts';
import { LOG_LEVELS } from '@offshoot/telemetry';
import * as z from 'zod';
import { tlsProblems } from './tls-settings';

export const wholeNumber = (min: number, max: number) =>
  z
    .string()
    .regex(/^\d+$/, 'must be a whole number')
    .transform(Number)
    .pipe(z.int().min(min).max(max));

/** Items with commas or spaces between them. */
export const listOf = (item: z.ZodType<string, string>) =>
  z
    .string()
    .transform((text) => text.split(/[\s,]+/).filter(Boolean))
    .pipe(z.array(item));

/** What an operator opens and closes to all guests, and to other projects' pulls. */
export const networkSettings = {
  OFFSHOOT_NETWORK_ALLOW: listOf(cidr).default([]),
  OFFSHOOT_NETWORK_DENY: listOf(cidr).default([]),
};

export const redisUrl = z.url({ protocol: /^rediss?$/ });

export const secret = z.string().min(16);

const fields = z.object({
  OFFSHOOT_NATS_URL: z.string(),
  OFFSHOOT_NATS_USER: z.string().optional(),
  OFFSHOOT_NATS_PASSWORD: z.string().optional(),
  /** Copies of each JetStream stream that the service makes, on a cluster of NATS servers. */
  OFFSHOOT_NATS_REPLICAS: wholeNumber(1, 5).default(1),
  OFFSHOOT_HOST: z.string().default('127.0.0.1'),
  /** 0 takes any free port. */
  OFFSHOOT_PORT: wholeNumber(0, 65_535).default(0),
  /** How other services reach this one, where that is not the address it listens on. */
  OFFSHOOT_ADVERTISE_URL: z.url().optional(),
  /** The same, where only the host differs. */
  OFFSHOOT_ADVERTISE_HOST: z
    .union([z.ipv6(), z.hostname()], 'must be a host, with no port')
    .optional(),
  /** PEM files. With them the service serves https, and nothing else. */
  OFFSHOOT_TLS_CERT: z.string().optional(),
  OFFSHOOT_TLS_KEY: z.string().optional(),
  OFFSHOOT_TLS_REQUIRED: z.stringbool().default(false),
  // Read by others, and only checked here.
  OFFSHOOT_REDIS_URL: z.string().optional(),
  NODE_EXTRA_CA_CERTS: z.string().optional(),
  OFFSHOOT_LOG_LEVEL: z.string().toLowerCase().pipe(z.enum(LOG_LEVELS)).default('info'),
  OFFSHOOT_TIMEOUT_SCALE: z.coerce.number().min(1).max(1000).default(1),
});

/** The settings of every service; docs/settings.md describes them. */
export const commonSettings = fields.superRefine((settings, context) => {
  for (const [name, message] of tlsProblems(settings)) {
    context.addIssue({ code: 'custom', path: [name], message });
  }
});

export type CommonSettings = z.output<typeof commonSettings>;

/**
 * Reads settings from the environment. Space around a value, such as the carriage return of a
 * file saved on Windows, is dropped, and an empty value counts as unset. Errors show no value.
 */
export function parseSettings<Schema extends z.ZodType>(
  schema: Schema,
  env: NodeJS.ProcessEnv,
): { settings: z.output<Schema> } | { problem: string } {
  const entries = Object.entries(env).map(([name, value]) => [name, value?.trim() || undefined]);
  const given = Object.fromEntries(entries) as NodeJS.ProcessEnv;
  const parsed = schema.safeParse(given);
  if (parsed.success) return { settings: parsed.data };
  const problems = parsed.error.issues.map(({ path, message }) => {
    const name = String(path[0]);
    return given[name] === undefined ? `${name} is not set` : `${name}: ${message}`;
  });
  return { problem: problems.join('; ') };
}
