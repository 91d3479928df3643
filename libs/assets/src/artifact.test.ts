import { mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterEach, beforeEach, expect, test, vi } from 'vitest';
import { contentKey, ensureArtifact } from './artifact';

let cache: string;
let dir: string;
beforeEach(() => {
  cache = mkdtempSync(join(tmpdir(), 'artifact-'));
  dir = join(cache, 'key');
});
afterEach(() => {
  vi.restoreAllMocks();
  rmSync(cache, { recursive: true });
});

const fill = async (workDir: string) => writeFileSync(join(workDir, 'file'), 'built');

test('of several set-ups at once, one builds and the others wait', async () => {
  const stderr = vi.spyOn(process.stderr, 'write').mockReturnValue(true);
  const build = vi.fn(async (workDir: string) => {
    await vi.waitFor(() => expect(stderr).toHaveBeenCalledTimes(2), { timeout: 50_000 });
    expect(readdirSync(cache)).not.toContain('key');
    await fill(workDir);
  });
  await Promise.all([1, 2, 3].map(() => ensureArtifact({ dir, build })));
  expect(build).toHaveBeenCalledOnce();
  expect(readFileSync(join(dir, 'file'), 'utf8')).toBe('built');
});

test('a failed or killed build leaves nothing that lasts', async () => {
  mkdirSync(join(cache, '.key.work-killed'));
  const build = (workDir: string) => fill(workDir).then(() => Promise.reject(new Error('no')));
  await expect(ensureArtifact({ dir, build })).rejects.toThrow('no');
  expect(readdirSync(cache)).toEqual(['.key.lock']);
  await ensureArtifact({ dir, build: fill });
  expect(readdirSync(dir)).toEqual(['file']);
});

test('a damaged artifact is built again, and a sound one is not', async () => {
  const spec = { dir, build: vi.fn(fill), check: () => readFileSync(join(dir, 'file')) };
  await ensureArtifact(spec);
  await ensureArtifact(spec);
  expect(spec.build).toHaveBeenCalledTimes(1);
  rmSync(join(dir, 'file'));
  await ensureArtifact(spec);
  expect(spec.build).toHaveBeenCalledTimes(2);
});

test('a key depends on where its inputs divide', () => {
  expect(contentKey('ab', 'c')).not.toBe(contentKey('a', 'bc'));
});
