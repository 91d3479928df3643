import type { Kit } from '../kit';

export const gradingOperations = (_kit: Kit) => ({});
