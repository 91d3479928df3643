import { z } from 'zod';
import { token } from '../fields';
import { call } from './call';

export const meteringCalls = {
  /** What the project has cost in this calendar month. Cheap enough to poll. */
  spent: call('metering.spent', z.object({ project: token }), z.object({ usd: z.string() })),
};
