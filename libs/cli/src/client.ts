import { connect, type Client } from '@offshoot/sdk';
import { Home } from './stack/home';
import { isServing, readRun } from './stack/run-record';
import { gatewayUrl, readSettings } from './stack/settings';
import { scaled } from './time-scale';
import { recorded } from './trace/recording';

/** Long enough for a crashed service to come back. */
const RETRY_FOR_MS = 15_000;

const variable = (name: string) => process.env[name]?.trim() || undefined;

/** The home whose stack the commands use, or null if `OFFSHOOT_URL` names another. */
export function targetHome(): Home | null {
  const home = new Home();
  const url = variable('OFFSHOOT_URL');
  if (url === undefined) return home;
  try {
    const settings = readSettings(home);
    return settings && gatewayUrl(settings) === url ? home : null;
  } catch {
    // A home that cannot be read is no obstacle to a stack that was named outright.
    return null;
  }
}

/** A client for `OFFSHOOT_URL`, or else for the home's stack. */
export const openClient = async ({ retryForMs = scaled(RETRY_FOR_MS) } = {}): Promise<Client> =>
  recorded(await connect({ ...targetOf(), retryForMs }));

export function targetOf(): { url: string; apiKey: string } {
  const home = targetHome();
  const apiKey = variable('OFFSHOOT_API_KEY');
  if (!home) {
    if (!apiKey) throw new Error('OFFSHOOT_URL is set, so OFFSHOOT_API_KEY must be set too');
    return { url: variable('OFFSHOOT_URL') ?? '', apiKey };
  }
  const settings = readSettings(home);
  if (!settings || !isServing(readRun(home))) {
    throw new Error(
      `no stack is up in ${home.dir}: run \`offshoot up --detach\`, or set OFFSHOOT_URL`,
    );
  }
  return { url: gatewayUrl(settings), apiKey: apiKey ?? settings.apiKey };
}
