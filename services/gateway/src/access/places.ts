/** Where projects, keys and the audit log are in Redis. */
export const inRedis = {
  /** A hash of each project's record, by name. */
  projects: 'gateway:projects',
  key: (id: string) => `gateway:key:${id}`,
  /** The id of the key whose secret has this SHA-256. */
  secret: (sha256: string) => `gateway:secret:${sha256}`,
  /** A project's key ids, by when each was made, and by when each will be forgotten. */
  keysOf: (project: string) => `gateway:keys:${project}`,
  keyEndsOf: (project: string) => `gateway:key-ends:${project}`,
  /** A hash of a project's secrets, by name. */
  secretsOf: (project: string) => `gateway:secrets:${project}`,
  /** What the E2B protocol needs remembered between its requests. */
  envdTokens: 'gateway:e2b:1:tokens',
  e2bBuild: (project: string, id: string) => `gateway:e2b:1:build:${project}:${id}`,
  e2bFile: (project: string, hash: string) => `gateway:e2b:1:file:${project}:${hash}`,
  e2bWatch: (sandboxId: string, id: string) => `gateway:e2b:1:watch:${sandboxId}:${id}`,
  e2bVolumeTurns: 'gateway:e2b:1:volume:',
  rate: (project: string) => `gateway:rate:${project}`,
  audit: (project: string, kind: string) => `gateway:audit:${project}:${kind}`,
};
