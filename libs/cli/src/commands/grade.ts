import type { Command } from 'commander';

export function addGradeCommand(_program: Command): void {}
