import { run } from './run';

export const DEBIAN_SUITE = 'bookworm';

/** Settings of the machine's apt that say how to reach the archive. mmdebstrap reads none. */
const CARRIED_SETTINGS = ['Check-Valid-Until', 'Check-Date', 'ForceIPv4', 'ForceIPv6'];

export interface ArchiveAccess {
  args: string[];
  /** The proxy goes in the environment, since its address may hold a password. */
  env: Record<string, string>;
}

/** What mmdebstrap needs to reach its default mirror from this machine. */
export async function archiveAccess(): Promise<ArchiveAccess> {
  return parseAptConfig((await run('apt-config', ['dump', 'Acquire'])).toString());
}

export function parseAptConfig(dump: string): ArchiveAccess {
  const access: ArchiveAccess = { args: ['--aptopt=Acquire::Retries "3"'], env: {} };
  for (const [, name = '', value = ''] of dump.matchAll(/^Acquire::(\S+) "(.+)";$/gm)) {
    if (CARRIED_SETTINGS.includes(name)) access.args.push(`--aptopt=Acquire::${name} "${value}"`);
    if (name.toLowerCase() === 'http::proxy' && value.includes('://')) {
      access.env.http_proxy = value;
    }
  }
  return access;
}
