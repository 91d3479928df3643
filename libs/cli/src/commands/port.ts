import type { Command } from 'commander';
import { call } from '../calls';
import { openClient } from '../client';
import { jsonFlag, seconds, wholeNumber } from '../flags';
import { printResult, type JsonFlag } from '../output';

async function url(id: string, port: number, flags: JsonFlag & { expires?: number }) {
  const request = { id, port, expiresInMs: flags.expires };
  const result = await call('port.url', request);
  printResult(flags, result, [result.public ? result.url : result.link]);
}

const set = (isPublic: boolean) => async (id: string, port: number, flags: JsonFlag) => {
  const client = await openClient();
  // Asked first, so that a cluster with no proxy says so and nothing changes.
  const lines = isPublic ? [(await client.call('port.url', { id, port })).url] : [];
  printResult(flags, await client.call('port.set', { id, port, public: isPublic }), lines);
};

export function addPortCommands(program: Command): void {
  const port = program
    .command('port')
    .description("reach a guest's web server through the gateway");
  const verb = (name: string, help: string) =>
    port
      .command(`${name} <ID>`)
      .argument('<PORT>', 'the port in the guest', wholeNumber(1, 65_535))
      .description(help)
      .addOption(jsonFlag());
  verb('url', 'print a link to it, with a token unless it is public')
    .option('--expires <S>', 'seconds for which the token works (default: a day)', seconds)
    .action(url);
  verb('public', 'let anybody reach it, and print its URL').action(set(true));
  verb('private', 'ask for a token again').action(set(false));
}
