import * as z from 'zod';
import { token } from '../fields';
import { call } from './call';

export const meteringCalls = {
  /** What the project has cost in this calendar month, or a group in all. Cheap enough to poll. */
  spent: call(
    'metering.spent',
    z.object({ project: token, groupId: token.optional() }),
    z.object({ usd: z.string() }),
  ),
};
