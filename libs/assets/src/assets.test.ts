import { execFileSync } from 'node:child_process';
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join, resolve } from 'node:path';
import { build } from 'esbuild';
import { afterEach, beforeEach, describe, expect, test } from 'vitest';
import { cacheDir, firecrackerOverride, homeDir, readImageDir } from './index';

let dir: string;
beforeEach(() => {
  dir = mkdtempSync(join(tmpdir(), 'assets-'));
});
afterEach(() => rmSync(dir, { recursive: true }));

function put(name: string, content = '', mode = 0o644) {
  const path = join(dir, name);
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, content, { mode });
  return path;
}
const fakeProgram = (name: string, says: string) => put(name, `#!/bin/sh\necho ${says}\n`, 0o755);

test('folders come from our variables, then XDG, then the home folder', () => {
  const env = { HOME: '/h', XDG_CACHE_HOME: '/c', XDG_STATE_HOME: '/s' };
  expect(cacheDir({ ...env, OFFSHOOT_CACHE: 'near' })).toBe(resolve('near'));
  expect(homeDir({ ...env, OFFSHOOT_HOME: '/own' })).toBe('/own');
  expect([cacheDir(env), homeDir(env)]).toEqual(['/c/offshoot', '/s/offshoot']);
  expect(cacheDir({ HOME: '/h', OFFSHOOT_CACHE: '' })).toBe('/h/.cache/offshoot');
  expect(homeDir({ HOME: '/h', XDG_STATE_HOME: 'relative' })).toBe('/h/.local/state/offshoot');
});

describe('loadAssets, bundled into the dist folder of a checkout', () => {
  const blockd = 'target/x86_64-unknown-linux-gnu/release/blockd';
  let manifest: any;
  const load = (env = {}) =>
    JSON.parse(execFileSync(process.execPath, [join(dir, 'dist/a.mjs')], { env }).toString());

  beforeEach(async () => {
    for (const name of ['Cargo.toml', blockd, 'base/image.json']) put(name);
    put('package.json', '{}');
    manifest = {
      version: 1,
      kernel: { path: put('vmlinux'), version: '6.12' },
      initramfs: { path: put('initramfs'), digest: 'sha256:0' },
      baseImage: { dir: join(dir, 'base'), blobs: [] },
      firecracker: null,
      firecrackerAbsence: 'offline',
    };
    put('dist/assets.json', JSON.stringify(manifest));
    const contents = `import { loadAssets } from './index';
      let result; try { result = loadAssets() } catch (error) { result = error.message }
      console.log(JSON.stringify(result));`;
    await build({
      stdin: { contents, resolveDir: import.meta.dirname },
      outfile: join(dir, 'dist/a.mjs'),
      bundle: true,
      platform: 'node',
      format: 'esm',
    });
  });

  test('gives what set-up recorded, or the Firecracker that the environment names', () => {
    const { version, ...recorded } = manifest;
    const layersDir = '/cache/templates';
    expect(load({ OFFSHOOT_CACHE: '/cache' })).toEqual({
      ...recorded,
      blockd: join(dir, blockd),
      layersDir,
    });
    const binary = fakeProgram('fc/firecracker', 'Firecracker v1.2.3');
    fakeProgram('fc/jailer', 'Jailer v1.2.3');
    expect(load({ OFFSHOOT_FIRECRACKER: binary })).toMatchObject({
      firecracker: { binary, version: '1.2.3' },
      firecrackerAbsence: null,
    });
  });

  test('names what is missing or unreadable, and the cure', () => {
    rmSync(manifest.kernel.path);
    expect(load()).toMatch(/vmlinux is missing: run `npm run setup`/);
    put('dist/assets.json', JSON.stringify({ ...manifest, version: 2 }));
    expect(load()).toMatch(/assets.json is not valid \(version.*run `npm run setup`/);
    put('dist/assets.json', '{');
    expect(load()).toMatch(/assets.json cannot be read.*run `npm run setup`/);
    rmSync(join(dir, 'dist/assets.json'));
    expect(load()).toMatch(/assets.json is missing: run `npm run setup`/);
  });
});

describe('OFFSHOOT_FIRECRACKER', () => {
  const override = (path: string) => firecrackerOverride({ OFFSHOOT_FIRECRACKER: path });

  test("takes the official release's folder or binary", () => {
    const binary = fakeProgram('firecracker-v1.16.1-x86_64', 'Firecracker v1.16.1');
    const jailer = fakeProgram('jailer-v1.16.1-x86_64', 'Jailer v1.16.1');
    put('firecracker-v1.16.1-x86_64.debug');
    expect(override(dir)).toEqual({ binary, jailer, version: '1.16.1' });
    expect(override(binary)).toEqual({ binary, jailer, version: '1.16.1' });
  });

  test('says what is wrong with a bad value', () => {
    expect(() => override(join(dir, 'no'))).toThrow(/OFFSHOOT_FIRECRACKER.*does not exist/);
    expect(() => override(dir)).toThrow(/holds no firecracker/);
    expect(() => override(put('notes'))).toThrow(/not executable/);
    expect(() => override(fakeProgram('other', 'hello'))).toThrow(/is not Firecracker/);
    fakeProgram('firecracker', 'Firecracker v1.16.1');
    expect(() => override(dir)).toThrow(/no jailer beside/);
    fakeProgram('jailer', 'Jailer v1.15.0');
    expect(() => override(dir)).toThrow(/is v1.16.1, but .* is v1.15.0/);
  });
});

test('readImageDir checks the manifest against the files', () => {
  const digest = `sha256:${'0'.repeat(64)}`;
  const layer = { file: 'layer.lsmt', digest, fileBytes: 3, sumsDigest: digest };
  const config = { user: 'user', cwd: '/', env: {} };
  const image = { version: 1, name: 'base', sizeBytes: 4096, config, layers: [layer] };
  put('image.json', `\uFEFF${JSON.stringify(image)}\r\n`);
  put('layer.lsmt', 'abc');
  expect(() => readImageDir(dir)).toThrow(/layer.lsmt.sums is missing/);
  put('layer.lsmt.sums');
  expect(readImageDir(dir)).toEqual(image);
  put('layer.lsmt', 'ab');
  expect(() => readImageDir(dir)).toThrow(/has 2 bytes, but image.json says 3/);
  put('image.json', JSON.stringify({ ...image, layers: [{ ...layer, file: '../layer.lsmt' }] }));
  expect(() => readImageDir(dir)).toThrow(/layers.0.file/);
});
