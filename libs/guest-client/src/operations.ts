import * as z from 'zod';

/** The newest protocol. This client serves every earlier one; an agent reports its own in `hello`. */
export const AGENT_PROTOCOL = 6;
/** The most that one read returns (for each stream), and a good size for one write. */
export const MAX_CHUNK_BYTES = 512 * 1024;

const count = z.int().nonnegative();
const id = z.string().min(1).max(256);
const text = z.string();
const path = text;
const user = z.string().optional();
const env = z.record(z.string(), z.string());
const mode = count.max(0o7777).optional();
const waitMs = count.max(24 * 3600_000);
const chunkBytes = count.max(MAX_CHUNK_BYTES);
const cells = z.int().min(1).max(0xffff);
const ownerId = count.max(0xffff_fffe).optional();
const nothing = z.object({});

/**
 * Checks items one by one and stops at the first bad one. zod would describe every fault, and a
 * guest can fit millions of them in one reply.
 */
const allFit = (item: z.ZodType, items: unknown[]) => items.every((i) => item.safeParse(i).success);
const listOf = <T extends z.ZodType>(item: T) =>
  z.custom((list) => Array.isArray(list) && allFit(item, list), 'bad list').pipe(z.array(item));
const texts = z
  .custom((map) => map instanceof Object && allFit(text, Object.values(map)), 'bad map')
  .pipe(env);

const identity = z.strictObject({
  sandboxId: z.string(),
  hostname: z.string(),
  /** 32 hexadecimal digits. */
  machineId: z.string(),
  /** 16 to 512 bytes. */
  entropyHex: z.string(),
  env,
  user,
  cwd: path.optional(),
});

const commandExit = z.object({
  outcome: z.enum(['exited', 'signalled', 'timeout', 'out_of_memory']),
  exitCode: count.max(255).nullable(),
  signal: z.string().max(32).nullable(),
  durationMs: count,
});
const span = z
  .object({ offset: count, length: chunkBytes, total: count })
  .refine((s) => s.length === 0 || s.offset + s.length <= s.total, 'runs past its total');
/** Null while the command waits for a thaw or for its turn in a named shell. */
const pid = count.nullable();
const commandOutput = z.object({ pid, stdout: span, stderr: span, exit: commandExit.nullable() });

const fileType = z.enum(['file', 'directory', 'symlink', 'other']);
const entry = z.object({
  name: z.string(),
  path,
  type: fileType,
  sizeBytes: z.number().nonnegative(),
  /** Permission bits only. */
  mode: count,
  uid: count,
  gid: count,
  owner: z.string(),
  group: z.string(),
  modifiedMs: z.number(),
  symlinkTarget: z.string().nullable(),
  resolved: z.object({ path, type: fileType }).optional(),
  attributes: texts.optional(),
});
const oneEntry = z.object({ entry });
const watchEvent = z.object({
  type: z.enum(['create', 'write', 'remove', 'rename', 'chmod']),
  path,
});

/** Safe to run again as it is. */
const repeatable = <P extends z.ZodRawShape, R extends z.ZodType>(params: P, result: R) => ({
  params: z.strictObject(params),
  result,
  keyed: false,
});
/** Sent with a key, the caller's or the client's own, so that a resend does not run it again. */
const keyed = <P extends z.ZodRawShape, R extends z.ZodType>(params: P, result: R) => ({
  ...repeatable(params, result),
  keyed: true,
});

/** Every operation of the agent; docs/reference/guest-agent.md says what each does. */
export const operations = {
  hello: repeatable(
    {
      identity: identity.optional(),
      connected: z.boolean().optional(),
      stopProcesses: z.literal(true).optional(),
    },
    z.object({ protocol: z.int().min(1), bootId: z.string().max(64) }),
  ),
  freeze: repeatable({}, nothing),
  ping: repeatable({}, nothing),
  sync: repeatable({}, nothing),
  usage: repeatable(
    {},
    z.object({ memoryUsedBytes: count, memoryCachedBytes: count, diskUsedBytes: count }),
  ),
  trim: repeatable({ leastBytes: count }, z.object({ dropped: z.boolean() })),
  activity: repeatable(
    {},
    z.object({
      cpuMicros: count,
      writtenBytes: count,
      processes: count,
      connected: z.boolean(),
      timed: listOf(id),
    }),
  ),
  'grade.begin': repeatable(
    { id, user },
    z.object({
      owner: z.string().regex(/^\d{1,10}:\d{1,10}$/),
      rewardFile: z.string().regex(/^[\w./-]{1,256}$/),
      sealed: z.boolean(),
    }),
  ),
  'grade.seal': repeatable({}, nothing),
  'grade.reward': repeatable({}, z.object({ text: text.max(4096).nullable() })),
  'volume.mount': repeatable(
    { drive: count, path, readOnly: z.boolean(), blank: z.boolean() },
    nothing,
  ),
  'volume.sync': repeatable({ path }, nothing),

  'command.start': repeatable(
    {
      id,
      /** Exactly one of `argv` and `script`. */
      argv: z.array(z.string()).optional(),
      script: z.string().optional(),
      env: env.optional(),
      cwd: path.optional(),
      user,
      timeoutMs: z.int().positive().optional(),
      stdin: z.enum(['closed', 'open']),
      pty: z.strictObject({ cols: cells, rows: cells }).optional(),
      shell: id.optional(),
      lossless: z.boolean().optional(),
      tag: z.string().max(256).optional(),
      waitMs: waitMs.optional(),
      maxBytes: chunkBytes.optional(),
    },
    commandOutput,
  ),
  'command.read': repeatable(
    {
      id,
      stdoutOffset: count,
      stderrOffset: count,
      maxBytes: chunkBytes,
      waitMs,
      until: z.enum(['output', 'end']),
    },
    commandOutput,
  ),
  'command.write': keyed(
    { id, offset: count.optional(), close: z.boolean().optional(), waitMs: waitMs.optional() },
    // `accepted` counts the payload's bytes that are now taken, for callers that keep no offset.
    z.object({ offset: count, accepted: count }),
  ),
  'command.signal': keyed({ id, signal: z.string(), tree: z.boolean().optional() }, nothing),
  'command.resize': repeatable({ id, cols: cells, rows: cells }, nothing),
  'command.list': repeatable(
    {},
    z.object({
      commands: listOf(
        z.object({
          id,
          pid,
          argv: listOf(text),
          env: texts,
          /** `argv` and `env` were shortened to fit. */
          clipped: z.boolean(),
          tag: z.string().nullable(),
          shell: z.string().nullable(),
          user: z.string(),
          cwd: path,
          pty: z.boolean(),
          stdoutBytes: count,
          stderrBytes: count,
          exit: commandExit.nullable(),
        }),
      ),
    }),
  ),
  'shell.list': repeatable({}, z.object({ shells: listOf(z.object({ name: id, cwd: path })) })),
  'shell.close': keyed({ name: id }, nothing),

  'file.stat': repeatable({ path, user, follow: z.boolean().optional() }, oneEntry),
  'file.list': repeatable(
    { path, user, depth: z.int().min(1), after: z.string().optional(), limit: z.int().min(1) },
    z.object({ entries: listOf(entry), next: z.string().nullable() }),
  ),
  'file.read': repeatable(
    { path, user, offset: count, length: chunkBytes },
    z.object({ sizeBytes: count, eof: z.boolean() }),
  ),
  'file.write': keyed(
    {
      path,
      user,
      offset: count.optional(),
      append: z.boolean().optional(),
      /** Empties the file first. Without it, bytes outside the write stay. */
      truncate: z.boolean().optional(),
      mode,
    },
    oneEntry,
  ),
  'file.mkdir': keyed({ path, user, mode }, z.object({ entry, created: z.boolean() })),
  'file.move': keyed({ from: path, to: path, user }, oneEntry),
  'file.remove': keyed({ path, user, recursive: z.boolean() }, nothing),
  'file.symlink': keyed({ path, user, target: path }, oneEntry),
  'file.change': keyed(
    { path, user, mode, uid: ownerId, gid: ownerId, modifiedMs: count.optional() },
    oneEntry,
  ),
  'file.xattrs': keyed(
    // Names start with `user.`; null removes one.
    { path, user, set: z.record(z.string(), z.string().nullable()).optional() },
    z.object({ xattrs: texts }),
  ),
  'file.usage': repeatable(
    { path, user },
    z.object({ totalBytes: count, usedBytes: count, availableBytes: count }),
  ),

  'watch.start': repeatable({ id, path, user, recursive: z.boolean() }, nothing),
  'watch.read': repeatable(
    { id, offset: count, waitMs },
    z.object({ events: listOf(watchEvent), next: count, dropped: z.boolean() }),
  ),
  'watch.stop': repeatable({ id }, nothing),

  'tunnel.open': repeatable({ id, port: z.int().min(1).max(0xffff) }, nothing),
  'tunnel.write': repeatable(
    { id, offset: count, close: z.boolean().optional(), waitMs: waitMs.optional() },
    z.object({ offset: count }),
  ),
  'tunnel.read': repeatable(
    { id, offset: count, maxBytes: chunkBytes, waitMs },
    z.object({ eof: z.boolean() }),
  ),
  'tunnel.close': repeatable({ id }, nothing),
};

export type Operation = keyof typeof operations;
export type Params<Op extends Operation> = z.input<(typeof operations)[Op]['params']>;
export type Result<Op extends Operation> = z.output<(typeof operations)[Op]['result']>;
export type Reply<Op extends Operation> = Result<Op> & { payload: Buffer };

export type Identity = z.input<typeof identity>;
export type CommandExit = z.output<typeof commandExit>;
export type Entry = z.output<typeof entry>;
export type WatchEvent = z.output<typeof watchEvent>;
