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
  rate: (project: string) => `gateway:rate:${project}`,
  audit: (project: string, kind: string) => `gateway:audit:${project}:${kind}`,
};
