import { mkdir, readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { archiveAccess, run, shellWord } from '@offshoot/assets';

/** Where assemble.sh shows the folder to a recipe. */
const INSIDE = '/tmp/.settings';
const AUTHORITIES = `${INSIDE}/authorities.pem`;
const SYSTEM_AUTHORITIES = '/etc/ssl/certs/ca-certificates.crt';
const PROXY = /^(https?|all|no)_proxy$/i;
const NPM_SETTING = /^npm_config_(registry|(https?_)?proxy|noproxy)$/i;
/** Those that say how to reach an index. The rest name this machine's own folders. */
const PIP_SETTING =
  /^(global|install|:env:)\.(index-url|extra-index-url|trusted-host|proxy|retries|(?:default-)?timeout)='(.*)'$/gm;
const PIP_PRECEDENCE = ['global', 'install', ':env:'];

/** A machine need have neither pip nor npm, nor any file of theirs. */
const orNothing = (reading: Promise<Buffer>) => reading.then(String, () => '');
const contentsOf = async (paths: (string | undefined)[]) => {
  const unique = [...new Set(paths)].filter((path) => path !== undefined);
  return (await Promise.all(unique.map((path) => orNothing(readFile(path))))).join('\n');
};

/** The variables that stand for what `pip config list` has printed. */
export function pipVariables(listing: string): Record<string, string> {
  const rank = ([, section = '']: RegExpExecArray) => PIP_PRECEDENCE.indexOf(section);
  return Object.fromEntries(
    [...listing.matchAll(PIP_SETTING)]
      .sort((a, b) => rank(a) - rank(b))
      .map(([, , name = '', value = '']) => [
        `PIP_${name.toUpperCase().replaceAll('-', '_')}`,
        value.replaceAll('\\n', ' ').trim(),
      ]),
  );
}

/**
 * Fills a new folder with how this machine reaches the archives of Debian, Python and npm. Its file
 * `env` is all the environment that a recipe gets, so it sees none of this process's secrets.
 */
export async function writePackageSettings(dir: string): Promise<void> {
  const { env } = process;
  const ask = (program: string, ...args: string[]) => orNothing(run(program, args, { cwd: '/' }));
  const [apt, pip, ...npmFiles] = await Promise.all([
    archiveAccess(),
    ask('python3', '-m', 'pip', 'config', 'list'),
    ask('npm', 'config', 'get', 'globalconfig'),
    ask('npm', 'config', 'get', 'userconfig'),
  ]);
  const npmrc = await contentsOf(npmFiles.map((path) => path.trim()));
  const authorities = await contentsOf([
    ...[SYSTEM_AUTHORITIES, env.SSL_CERT_FILE, env.NODE_EXTRA_CA_CERTS],
    ...[...pip.matchAll(/\.cert='(.*)'$/gm)].map(([, path]) => path),
    /^cafile\s*=\s*"?([^"\n]+)/m.exec(npmrc)?.[1],
  ]);
  const trusting = ['SSL_CERT_FILE', 'CURL_CA_BUNDLE', 'GIT_SSL_CAINFO', 'NODE_EXTRA_CA_CERTS'];
  const variables = {
    ...Object.fromEntries(
      Object.entries(env).filter(([name]) => PROXY.test(name) || NPM_SETTING.test(name)),
    ),
    ...apt.env,
    ...pipVariables(pip),
    ...Object.fromEntries(
      [...trusting, 'PIP_CERT', 'npm_config_cafile'].map((name) => [name, AUTHORITIES]),
    ),
    APT_CONFIG: `${INSIDE}/apt.conf`,
    npm_config_userconfig: `${INSIDE}/npmrc`,
  };
  const files = {
    env: Object.entries(variables)
      .map(([name, value = '']) => `export ${name}=${shellWord(value)}\n`)
      .join(''),
    'apt.conf': apt.args.map((arg) => `${arg.replace('--aptopt=', '')};\n`).join(''),
    'authorities.pem': authorities,
    npmrc,
  };
  await mkdir(dir, { mode: 0o700 });
  for (const [name, text] of Object.entries(files)) await writeFile(join(dir, name), text);
}
