import { formatUsd, token, type Picodollars, type UsageSelection } from '@offshoot/contracts';
import { KeyedQueue } from '@offshoot/service';
import { LRUCache } from 'lru-cache';
import { Charges, type Charge } from './charges';
import type { Horizons } from './horizon';
import type { Ledger } from './ledger';
import { periodAt } from './periods';
import type { Rates } from './rates';
import { Report } from './report';
import { costOf, overlap } from './sum';
import { Tariff, type Span } from './tariff';

const ACCOUNTS_KEPT = 10_000;

/** A project's cost in one month, up to a revision of the ledger. */
class Account {
  revision = 0;
  ended: Picodollars = 0n;
  readonly charges = new Charges((charge) => (this.ended += this.costOf(charge)));

  constructor(
    /** It holds for one month and one list of rate cards. */
    readonly terms: string,
    private readonly month: Span,
    private readonly tariff: Tariff,
  ) {}

  costOf(charge: Charge): Picodollars {
    const part = overlap(charge, this.month);
    return part ? costOf(this.tariff, charge, part) : 0n;
  }
}

/** Answers what was used, and what it cost. */
export class Usage {
  private readonly accounts = new LRUCache<string, Account>({ max: ACCOUNTS_KEPT });
  private readonly turns = new KeyedQueue();

  constructor(
    private readonly ledger: Ledger,
    private readonly rates: Rates,
    private readonly horizons: Pick<Horizons, 'current'>,
  ) {}

  async report(
    project: string,
    request: UsageSelection & { by?: string[]; limit?: number; after?: string },
  ) {
    const { by = [], sandboxId, allProjects } = request;
    const [cards, horizon] = await Promise.all([this.rates.list(), this.horizons.current()]);
    const report = new Report(request, by, new Tariff(cards), horizon);
    // Text that is no id, such as a wildcard, must not become part of a subject.
    if (sandboxId === undefined || token.safeParse(sandboxId).success) {
      const which = { project: allProjects ? undefined : project, sandboxId };
      await this.ledger.read(which, (entry) => report.take(entry));
    }
    return report.finish(request);
  }

  /** This calendar month's cost. It reads only what the ledger has gained since the last time. */
  spent(project: string): Promise<string> {
    return this.turns.run(project, async () => {
      const [cards, horizon] = await Promise.all([this.rates.list(), this.horizons.current()]);
      const month = periodAt('month', horizon.nowMs);
      const terms = `${month.fromMs} ${cards.length}`;
      const kept = this.accounts.get(project);
      const account = kept?.terms === terms ? kept : new Account(terms, month, new Tariff(cards));
      // A read that fails has added an unknown part.
      this.accounts.delete(project);
      account.revision = await this.ledger.read({ project, after: account.revision }, (entry) =>
        account.charges.take(entry),
      );
      this.accounts.set(project, account);
      let cost = account.ended;
      for (const charge of account.charges.rest(horizon)) cost += account.costOf(charge);
      return formatUsd(cost);
    });
  }
}
