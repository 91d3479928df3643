import type { Volume } from '@offshoot/contracts';
import * as z from 'zod';
import { grantOf } from '../../access/tokens';
import type { E2bParts } from '../parts';
import type { Asked, Routes } from './route';

export const volumeSubject = (name: string) => ['volume', name];

const namesOf = ({ name }: Volume) => ({ volumeID: name, name });

export function volumeRoutes({ tokens, publicUrl }: E2bParts): Routes {
  const withToken = (volume: Volume, { principal }: Asked) => ({
    ...namesOf(volume),
    token: tokens.sign(volumeSubject(volume.name), grantOf(principal, Infinity)),
    // With no domain, an SDK that lacks E2B_VOLUME_API_URL would send the token to E2B.
    domain: new URL(publicUrl).host,
  });

  return {
    async 'POST /volumes'(asked) {
      const request = await asked.body(z.strictObject({ name: z.string() }));
      return [201, withToken(await asked.call('volume.create', request), asked)];
    },

    async 'GET /volumes'({ call }) {
      const all: Volume[] = [];
      for (let after: string | null | undefined; after !== null;) {
        const page: { volumes: Volume[]; next: string | null } = await call('volume.list', {
          after,
        });
        all.push(...page.volumes);
        after = page.next;
      }
      return [200, all.map(namesOf)];
    },

    'GET /volumes/:id': async (asked) => [
      200,
      withToken(await asked.call('volume.get', { name: asked.id }), asked),
    ],

    async 'DELETE /volumes/:id'({ call, id }) {
      await call('volume.delete', { name: id });
      return [204];
    },
  };
}
