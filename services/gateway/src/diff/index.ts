import type { Kit } from '../kit';

export const diffOperations = (_kit: Kit) => ({});
