export type Rule =
  | 'lost-write'
  | 'wrong-bytes'
  | 'silent-rewind'
  | 'unexplained-loss'
  | 'double-run'
  | 'false-record'
  | 'hang'
  | 'bad-error'
  | 'fault-as-result'
  | 'ran-twice'
  | 'wrong-identity'
  | 'bad-usage'
  | 'guest-stopped'
  | 'crash'
  | 'leak';

/** The platform broke a promise. Any other error in a run is the harness's own. */
export class Violation extends Error {
  constructor(
    readonly rule: Rule,
    message: string,
  ) {
    super(message);
  }
}
