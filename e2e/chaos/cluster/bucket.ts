import { randomBytes } from 'node:crypto';
import { paginateListObjectsV2, S3 } from '@aws-sdk/client-s3';
import { TIMEOUT_SCALE, waitFor } from '@offshoot/testing';

const NAME = 'offshoot';
const REGION = 'us-east-1';
const REQUEST_TIMEOUT_MS = 20_000 * TIMEOUT_SCALE;

process.env.AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED ??= 'true';

/** The cluster's bucket, as somebody who has its keys sees it. */
export class Bucket {
  readonly credentials = {
    accessKeyId: randomBytes(10).toString('hex'),
    secretAccessKey: randomBytes(20).toString('hex'),
  };
  private readonly client: S3;

  constructor(readonly endpoint: string) {
    this.client = new S3({
      endpoint,
      region: REGION,
      credentials: this.credentials,
      forcePathStyle: true,
      defaultsMode: 'standard',
      requestHandler: { requestTimeout: REQUEST_TIMEOUT_MS, throwOnRequestTimeout: true },
    });
  }

  /** The settings of a service that uses it. */
  get env(): Record<string, string> {
    return {
      OFFSHOOT_STORE_URL: `s3://${NAME}`,
      OFFSHOOT_S3_ENDPOINT: this.endpoint,
      AWS_REGION: REGION,
      AWS_ACCESS_KEY_ID: this.credentials.accessKeyId,
      AWS_SECRET_ACCESS_KEY: this.credentials.secretAccessKey,
    };
  }

  async create(): Promise<void> {
    await waitFor(() => this.client.createBucket({ Bucket: NAME }));
  }

  async keys(): Promise<string[]> {
    const keys: string[] = [];
    for await (const page of paginateListObjectsV2({ client: this.client }, { Bucket: NAME })) {
      keys.push(...(page.Contents ?? []).flatMap(({ Key }) => Key ?? []));
    }
    return keys;
  }

  async openUploads(): Promise<string[]> {
    const { Uploads = [] } = await this.client.listMultipartUploads({ Bucket: NAME });
    return Uploads.flatMap(({ Key }) => Key ?? []);
  }

  async read(key: string): Promise<Buffer> {
    const { Body } = await this.client.getObject({ Bucket: NAME, Key: key });
    return Buffer.from((await Body?.transformToByteArray()) ?? []);
  }

  async write(key: string, bytes: Buffer): Promise<void> {
    // MinIO goes on taking its disk for full for a moment.
    await waitFor(() => this.client.putObject({ Bucket: NAME, Key: key, Body: bytes }));
  }
}
