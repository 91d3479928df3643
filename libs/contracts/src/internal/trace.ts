import * as z from 'zod';
import { count, token } from '../fields';
import { span, traceId } from '../public/trace';
import { call } from './call';

const keptSpan = span.extend({
  /** Set on the gateway's span of a public request. */
  project: token.nullable(),
  /** Whether it serves a call. */
  serves: z.boolean(),
  /** Each of these calls left a child span in the process that answered it. */
  callsAnswered: count,
});
export type KeptSpan = z.infer<typeof keptSpan>;

/** Every process answers these. */
export const traceCalls = {
  spans: call(
    'trace.spans',
    z.object({ traceId }),
    z.object({ spans: z.array(keptSpan), cut: count }),
  ),
};
