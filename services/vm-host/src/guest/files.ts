import { derivedId } from '@offshoot/contracts';
import type { GuestOperations } from './operations';

export const fileOperations = {
  async 'file.read'(guest, { path, user, offset, maxBytes }) {
    const params = { path, user, offset, length: maxBytes };
    const { payload, eof, sizeBytes } = await guest.call('file.read', params);
    return { data: payload.toString('base64'), next: offset + payload.length, eof, sizeBytes };
  },

  async 'file.write'(guest, { id, data, encoding, ...target }, { operationId: key }) {
    const truncate = !target.append && target.offset === undefined;
    const payload = Buffer.from(data, encoding);
    return (await guest.call('file.write', { ...target, truncate }, { payload, key })).entry;
  },

  async 'file.stat'(guest, { id, ...target }) {
    return (await guest.call('file.stat', target)).entry;
  },

  async 'file.list'(guest, { id, ...target }) {
    const { entries, next } = await guest.call('file.list', target);
    return { entries, next };
  },

  async 'file.mkdir'(guest, { id, ...target }, { operationId: key }) {
    const { entry, created } = await guest.call('file.mkdir', target, { key });
    return { ...entry, created };
  },

  async 'file.change'(guest, { id, attributes: set, ...change }, { operationId: key }) {
    if (set)
      await guest.call('file.xattrs', { path: change.path, user: change.user, set }, { key });
    return (await guest.call('file.change', change, { key })).entry;
  },

  async 'file.symlink'(guest, { id, ...link }, { operationId: key }) {
    return (await guest.call('file.symlink', link, { key })).entry;
  },

  async 'file.move'(guest, { id, ...move }, { operationId: key }) {
    return (await guest.call('file.move', move, { key })).entry;
  },

  async 'file.remove'(guest, { id, ...target }, { operationId: key }) {
    await guest.call('file.remove', target, { key });
    return {};
  },

  async 'watch.start'(guest, { id, ...target }, { operationId }) {
    const watchId = derivedId(operationId, 'watch');
    await guest.call('watch.start', { id: watchId, ...target });
    return { watchId };
  },

  async 'watch.read'(guest, { watchId, offset, waitMs }) {
    const { payload, ...events } = await guest.call('watch.read', { id: watchId, offset, waitMs });
    return events;
  },

  async 'watch.stop'(guest, { watchId }) {
    await guest.call('watch.stop', { id: watchId });
    return {};
  },
} satisfies Partial<GuestOperations>;
