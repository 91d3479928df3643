import { createHash, randomBytes } from 'node:crypto';

const ID_LENGTH = 20;

/** 80 random bits, as lower-case hexadecimal. */
export const randomId = (): string => randomBytes(ID_LENGTH / 2).toString('hex');

/** The id of something that an operation makes, so that a retry finds it and makes no second. */
export function derivedId(operationId: string, what: string): string {
  return createHash('sha256').update(`${operationId}/${what}`).digest('hex').slice(0, ID_LENGTH);
}

/** The command that an exec runs, which the gateway must know even when the guest is gone. */
export const commandIdOf = ({ operationId }: { operationId: string }): string =>
  derivedId(operationId, 'command');
