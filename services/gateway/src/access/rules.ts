import type { AuditKind, OperationName, Scope, streamRoutes } from '@offshoot/contracts';

export interface Rule {
  scope: Scope;
  /** A second scope that it needs. */
  also?: Scope;
  /** The kind of entry that it leaves in the audit log. */
  audit?: AuditKind;
  /** Its `id` is a sandbox, and it touches nothing else: a key for that sandbox alone may call it. */
  narrow?: true;
  /** It starts guests, so it needs some budget. */
  starts?: true;
  /** It adds to what the project stores. Pause and resume do too, but are never refused for that. */
  stores?: true;
}

const read: Rule = { scope: 'read' };
const usage: Rule = { scope: 'usage' };
const admin: Rule = { scope: 'admin' };
const operator: Rule = { scope: 'operator' };
const operates: Rule = { scope: 'operator', audit: 'admin' };
const inGuest: Rule = { scope: 'exec', narrow: true };
const changesGuest: Rule = { ...inGuest, audit: 'guest' };
const changesSandbox: Rule = { scope: 'sandboxes', audit: 'resource', narrow: true };
const addsSandboxes: Rule = { scope: 'sandboxes', audit: 'resource', starts: true, stores: true };
const changesTemplate: Rule = { scope: 'templates', audit: 'resource' };
const addsTemplates: Rule = { ...changesTemplate, stores: true };

/** What each operation takes. Projects, keys and secrets enter their own changes in the audit log. */
export const RULES: Record<OperationName, Rule> = {
  'sandbox.create': addsSandboxes,
  'sandbox.fork': addsSandboxes,
  'sandbox.get': { ...read, narrow: true },
  'sandbox.list': read,
  'sandbox.timeout': changesSandbox,
  'sandbox.pause': changesSandbox,
  'sandbox.resume': { ...changesSandbox, starts: true },
  'sandbox.checkpoint': { ...changesSandbox, stores: true },
  'sandbox.snapshot': { scope: 'sandboxes', audit: 'resource', stores: true },
  'sandbox.delete': changesSandbox,
  'sandbox.update': { scope: 'sandboxes', audit: 'resource' },
  'sandbox.metrics': { ...read, narrow: true },
  'sandbox.rewind': { ...changesSandbox, starts: true },
  'history.list': inGuest,
  'history.get': inGuest,
  'history.export': inGuest,
  'history.record': changesGuest,
  'history.diff': { scope: 'exec', starts: true },
  'history.patch': { scope: 'exec', starts: true },
  'sandbox.grade': { scope: 'sandboxes', also: 'exec', audit: 'resource', starts: true },
  'group.create': addsSandboxes,
  'group.get': read,
  'group.list': read,
  'group.update': { scope: 'sandboxes', audit: 'resource' },
  'group.delete': { scope: 'sandboxes', audit: 'resource' },
  'group.exec': { scope: 'exec', audit: 'guest' },
  'port.set': changesSandbox,
  'port.url': changesGuest,

  'sandbox.exec': changesGuest,
  'command.start': changesGuest,
  'command.read': inGuest,
  'command.write': inGuest,
  'command.signal': changesGuest,
  'command.resize': inGuest,
  'command.list': inGuest,
  'shell.list': inGuest,
  'shell.close': changesGuest,
  'file.read': inGuest,
  'file.write': changesGuest,
  'file.stat': inGuest,
  'file.list': inGuest,
  'file.mkdir': changesGuest,
  'file.change': changesGuest,
  'file.symlink': changesGuest,
  'file.move': changesGuest,
  'file.remove': changesGuest,
  'watch.start': inGuest,
  'watch.read': inGuest,
  'watch.stop': inGuest,

  'template.list': read,
  'template.get': read,
  'template.tag': changesTemplate,
  'template.delete': changesTemplate,
  'template.pull': addsTemplates,
  'template.prepare': addsTemplates,
  'template.build': { ...addsTemplates, starts: true },
  'upload.missing': { scope: 'templates' },
  'upload.write': { scope: 'templates', stores: true },
  'job.get': read,
  'job.read': read,
  'job.list': read,
  'job.cancel': changesTemplate,
  'trace.get': read,

  'volume.create': { scope: 'sandboxes', audit: 'resource', stores: true },
  'volume.get': read,
  'volume.list': read,
  'volume.delete': { scope: 'sandboxes', audit: 'resource' },
  'artifact.create': { ...inGuest, audit: 'resource', stores: true },
  'artifact.link': { scope: 'exec', audit: 'resource' },
  'artifact.list': read,
  'artifact.delete': { scope: 'sandboxes', audit: 'resource' },
  'secret.set': { scope: 'secrets' },
  'secret.list': read,
  'secret.delete': { scope: 'secrets' },

  'usage.get': usage,
  'usage.report': usage,
  'rate.list': usage,
  'quota.get': usage,
  'project.list': read,
  'key.create': admin,
  'key.list': admin,
  'key.revoke': admin,
  'audit.list': admin,

  'project.create': operator,
  'quota.set': operator,
  'rate.set': operates,
  'node.list': operator,
  'node.drain': operates,
  'node.undrain': operates,
  'node.remove': operates,
  'store.status': operator,
  'store.collect': operates,
};

export type StreamName = keyof typeof streamRoutes;

/** Each stream, with its name in the audit log. */
export const STREAM_RULES: Record<StreamName, Rule & { name: string }> = {
  download: { ...inGuest, name: 'file.download' },
  upload: { ...changesGuest, name: 'file.upload' },
  tunnel: { ...changesGuest, name: 'port.tunnel' },
  uploadByDigest: { ...RULES['upload.write'], name: 'upload.content' },
};
