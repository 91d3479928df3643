import type { EventEmitter } from 'node:events';

export type Connection = EventEmitter & { destroy(): unknown; destroyed: boolean };

/** Cuts open connections whose permission has been taken away. */
export class Leashes {
  private readonly held = new Map<string, { isValid(): Promise<boolean>; open: Set<Connection> }>();

  /** Connections under one `permission` share a check. */
  hold(permission: string, isValid: () => Promise<boolean>, connection: Connection): void {
    if (connection.destroyed) return;
    const leash = this.held.get(permission) ?? { isValid, open: new Set<Connection>() };
    this.held.set(permission, leash);
    if (leash.open.has(connection)) return;
    leash.open.add(connection);
    connection.once('close', () => {
      leash.open.delete(connection);
      if (leash.open.size === 0) this.held.delete(permission);
    });
  }

  /** A check that cannot be made cuts nothing, so that an outage of Redis ends no stream. */
  async check(): Promise<void> {
    const checks = [...this.held.values()].map(async (leash) => {
      if (await leash.isValid().catch(() => true)) return;
      for (const connection of leash.open) connection.destroy();
    });
    await Promise.all(checks);
  }
}
