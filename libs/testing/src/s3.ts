import { randomBytes } from 'node:crypto';
import { startServer, type TestServer } from './server';
import { waitFor } from './wait';

const BUCKET = 'offshoot';
const REGION = 'us-east-1';

export interface TestS3 extends TestServer {
  /** All that a service or `openObjectStore` needs to use the bucket. */
  env: Record<
    | 'OFFSHOOT_STORE_URL'
    | 'OFFSHOOT_S3_ENDPOINT'
    | 'AWS_REGION'
    | 'AWS_ACCESS_KEY_ID'
    | 'AWS_SECRET_ACCESS_KEY',
    string
  >;
}

/** A real MinIO with one empty bucket. `url` is the store's: `s3://BUCKET`. */
export async function startS3(): Promise<TestS3> {
  const [accessKeyId, secretAccessKey] = [hex(10), hex(20)];
  const { port, ...server } = await startServer({
    name: 's3',
    command: 'minio',
    args: ({ host, port, dir }) => ['server', '--quiet', `--address=${host}:${port}`, `${dir}/s3`],
    env: {
      MINIO_ROOT_USER: accessKeyId,
      MINIO_ROOT_PASSWORD: secretAccessKey,
      MINIO_UPDATE: 'off',
      MINIO_BROWSER: 'off',
      MINIO_CALLHOME_ENABLE: 'off',
      // Without it, MinIO sets aside a large share of the machine's memory for buffers.
      MINIO_CI_CD: 'on',
    },
    greeting: { send: 'GET /minio/health/cluster HTTP/1.0\r\n\r\n', expect: /^HTTP\S+ 200/ },
  });
  const [url, endpoint] = [`s3://${BUCKET}`, `http://127.0.0.1:${port}`];
  process.env.AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED ??= 'true';
  const { S3 } = await import('@aws-sdk/client-s3');
  const client = new S3({
    endpoint,
    region: REGION,
    credentials: { accessKeyId, secretAccessKey },
    forcePathStyle: true,
    defaultsMode: 'standard',
  });
  try {
    await waitFor(() => client.createBucket({ Bucket: BUCKET }));
  } catch (error) {
    await server.stop();
    throw error;
  } finally {
    client.destroy();
  }
  const env = {
    OFFSHOOT_STORE_URL: url,
    OFFSHOOT_S3_ENDPOINT: endpoint,
    AWS_REGION: REGION,
    AWS_ACCESS_KEY_ID: accessKeyId,
    AWS_SECRET_ACCESS_KEY: secretAccessKey,
  };
  return { url, env, ...server };
}

const hex = (bytes: number) => randomBytes(bytes).toString('hex');
