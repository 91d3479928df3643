import type { Parts } from './parts';

export function serveParking(_parts: Parts): void {}
