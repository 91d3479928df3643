import { DOCKER_HUB } from '@offshoot/oci';
import { Pace } from './patience';
import { isLoopback, UntrustedError, type Transport } from './transport';

const HUB_HOST = 'registry-1.docker.io';

/** What all requests to one registry share. */
export class Registry {
  /** A limit on pulls must not stop running guests, so their reads keep their own pace. */
  readonly paces: { pull: Pace; read: Pace };
  readonly rateWindowMs: number;
  private readonly secure: URL;
  private readonly mayBePlain: boolean;
  private found: Promise<URL> | undefined;

  constructor(
    readonly name: string,
    readonly transport: Transport,
    options: { isInsecure: boolean; firstDelayMs: number; rateWindowMs: number },
  ) {
    this.paces = { pull: new Pace(options.firstDelayMs), read: new Pace(options.firstDelayMs) };
    this.rateWindowMs = options.rateWindowMs;
    this.secure = new URL(`https://${name === DOCKER_HUB ? HUB_HOST : name}/v2/`);
    this.mayBePlain = options.isInsecure || isLoopback(this.secure);
  }

  /** The URL of `/v2/`. Even where plain HTTP is allowed, HTTPS comes first. */
  base(): Promise<URL> {
    if (!this.mayBePlain) return Promise.resolve(this.secure);
    return (this.found ??= this.transport.send({ url: this.secure }).then(
      (response) => {
        response.close();
        return this.secure;
      },
      // The request itself then reports the certificate.
      (error: unknown) =>
        error instanceof UntrustedError ? this.secure : new URL(`http://${this.name}/v2/`),
    ));
  }

  /** After a failure, since the registry may have been down when its protocol was chosen. */
  forgetProtocol(): void {
    this.found = undefined;
  }
}
