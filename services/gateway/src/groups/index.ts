import type { Repeating } from '@offshoot/service';
import type { Kit } from '../kit';

export const openGroups = (_kit: Kit) => ({ operations: {}, loops: [] as Repeating[] });
