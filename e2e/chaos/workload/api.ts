import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import {
  connect,
  OffshootError,
  type Client,
  type OperationName,
  type RequestOf,
  type ResultOf,
} from '@offshoot/sdk';
import { TIMEOUT_SCALE } from '@offshoot/testing';
import type { Cluster } from '../cluster/cluster';
import type { Journal } from '../journal';
import { Violation } from '../model/violation';

/** Longer than any fault, and than the 3 minutes for which a guest's read waits for its source. */
export const PATIENCE_MS = 240_000 * TIMEOUT_SCALE;
const RETRY_MS = 500;
/** Any value above 0 makes the SDK send a request again if its gateway dies with it in hand. */
const NATS_RETRY_MS = 1;

/** The public API, through each gateway's HTTP door and through NATS in turn. */
export class Api {
  private turn = 0;

  private constructor(
    private readonly doors: Client[],
    private readonly journal: Journal,
  ) {}

  static async open(cluster: Cluster, journal: Journal): Promise<Api> {
    const settings = cluster.settingsOf('client');
    const apiKey = settings.OFFSHOOT_API_KEY;
    const doors = await Promise.all([
      ...cluster.gatewayUrls.map((url) =>
        connect({ transport: 'http', url, apiKey, retryForMs: 0 }),
      ),
      connect({
        transport: 'nats',
        apiKey,
        natsUrl: settings.OFFSHOOT_NATS_URL,
        user: settings.OFFSHOOT_NATS_USER,
        password: settings.OFFSHOOT_NATS_PASSWORD,
        inbox: settings.OFFSHOOT_NATS_INBOX,
        retryForMs: NATS_RETRY_MS,
      }),
    ]);
    return new Api(doors, journal);
  }

  /**
   * Repeats a request under one idempotency key while it fails with a retryable error. After
   * `giveUpMs` it throws that error; without, a call that never ends is a violation.
   */
  async call<Name extends OperationName>(
    name: Name,
    request: RequestOf<Name>,
    giveUpMs = Infinity,
  ): Promise<ResultOf<Name>> {
    const { data, script, ...shown } = request as Record<string, unknown>;
    const label = `${name} ${JSON.stringify(shown)}`;
    const options = { idempotencyKey: randomUUID(), signal: AbortSignal.timeout(PATIENCE_MS) };
    const startedMs = Date.now();
    const note = (text: string) =>
      this.journal.note(`${label} +${Date.now() - startedMs} ms ${text}`);
    for (let last = 'no answer'; ; await sleep(RETRY_MS)) {
      const door = this.doors[this.turn++ % this.doors.length] as Client;
      try {
        const result = await door.call(name, request, options);
        this.journal.count('operations', name);
        if (!/\.(get|list)$/.test(name)) note('ok');
        return result;
      } catch (error) {
        if (options.signal.aborted) throw new Violation('hang', `${label} never ended: ${last}`);
        if (!(error instanceof OffshootError)) throw error;
        note((last = `${error.code}: ${error.message}`));
        this.journal.count('errors', error.code);
        if (error.code === 'internal') throw new Violation('bad-error', `${label}: ${last}`);
        if (!error.retryable || Date.now() - startedMs > giveUpMs) throw error;
      }
    }
  }
}
