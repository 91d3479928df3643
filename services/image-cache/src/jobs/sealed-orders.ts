import { OffshootError } from '@offshoot/contracts';
import { Sealing } from '@offshoot/service';
import type { Claim } from './job-table';
import { order, type Order } from './order';

/** Encrypts orders, which hold credentials and build arguments, for as long as they are stored. */
export class SealedOrders {
  private readonly sealing: Sealing;

  constructor(clusterToken: string) {
    this.sealing = new Sealing(clusterToken, 'offshoot job orders 1');
  }

  /** The result opens only as this job of this project. */
  seal(project: string, id: string, plain: Order): string {
    return this.sealing.seal(JSON.stringify(plain), `${project}/${id}`);
  }

  open({ project, job: { id }, sealedOrder }: Claim): Order {
    try {
      return order.parse(JSON.parse(this.sealing.open(sealedOrder, `${project}/${id}`) ?? ''));
    } catch {
      // The cause is left out: it could quote the request, and errors are logged.
      throw new OffshootError(
        'unavailable',
        'a restart cut this job off, and its request cannot be read with the present cluster token: start it again',
      );
    }
  }
}
