import { expect, test } from 'vitest';
import { parseAptConfig } from './mmdebstrap';

test("apt's proxy is carried over, and stays off the command line", () => {
  const { args, env } = parseAptConfig(
    [
      'Acquire::http::Proxy "http://me:secret@127.0.0.1:3142";',
      'Acquire::Check-Valid-Until "false";',
      'Acquire::AllowInsecureRepositories "true";',
    ].join('\n'),
  );
  expect(env).toEqual({ http_proxy: 'http://me:secret@127.0.0.1:3142' });
  expect(args).toContain('--aptopt=Acquire::Check-Valid-Until "false"');
  expect(args.join()).not.toMatch(/secret|Insecure/);
});
