import { formatUsd, token, type Picodollars, type UsageSelection } from '@offshoot/contracts';
import { KeyedQueue } from '@offshoot/service';
import { LRUCache } from 'lru-cache';
import { Charges, type Charge } from './charges';
import type { Horizon, Horizons } from './horizon';
import type { Ledger } from './ledger';
import { periodAt } from './periods';
import type { Rates } from './rates';
import { Report } from './report';
import { costOf, overlap } from './sum';
import { Tariff, type Span } from './tariff';

const ACCOUNTS_KEPT = 10_000;

const ALL_TIME: Span = { fromMs: 0, toMs: Infinity };

const groupOf = (charge: Charge) => ('run' in charge ? charge.run.groupId : undefined);

/** A project's cost in one span of time, up to a revision of the ledger. */
class Account {
  revision = 0;
  readonly charges = new Charges((charge) => this.add(charge));
  /** By group, and in all under undefined. */
  private readonly ended = new Map<string | undefined, Picodollars>();

  constructor(
    /** It holds for one span and one list of rate cards. */
    readonly terms: string,
    private readonly span: Span,
    private readonly tariff: Tariff,
  ) {}

  total(horizon: Horizon, groupId: string | undefined): Picodollars {
    let cost = this.ended.get(groupId) ?? 0n;
    for (const charge of this.charges.rest(horizon)) {
      if (groupId === undefined || groupId === groupOf(charge)) cost += this.costOf(charge);
    }
    return cost;
  }

  private add(charge: Charge): void {
    const cost = this.costOf(charge);
    for (const key of new Set([undefined, groupOf(charge)])) {
      this.ended.set(key, (this.ended.get(key) ?? 0n) + cost);
    }
  }

  private costOf(charge: Charge): Picodollars {
    const part = overlap(charge, this.span);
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

  /**
   * This calendar month's cost, or all of a group's. It reads only what the ledger has gained since
   * the last time.
   */
  spent(project: string, groupId?: string): Promise<string> {
    const key = groupId === undefined ? project : `${project} groups`;
    return this.turns.run(key, async () => {
      const [cards, horizon] = await Promise.all([this.rates.list(), this.horizons.current()]);
      const span = groupId === undefined ? periodAt('month', horizon.nowMs) : ALL_TIME;
      const terms = `${span.fromMs} ${cards.length}`;
      const kept = this.accounts.get(key);
      const account = kept?.terms === terms ? kept : new Account(terms, span, new Tariff(cards));
      // A read that fails has added an unknown part.
      this.accounts.delete(key);
      account.revision = await this.ledger.read({ project, after: account.revision }, (entry) =>
        account.charges.take(entry),
      );
      this.accounts.set(key, account);
      return formatUsd(account.total(horizon, groupId));
    });
  }
}
