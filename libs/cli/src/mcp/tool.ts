import type { CallToolResult, ToolAnnotations } from '@modelcontextprotocol/sdk/types.js';
import { api } from '@offshoot/contracts';
import type { Offshoot, SandboxHandle } from '@offshoot/sdk';
import * as z from 'zod';

/** Under the minute after which most clients give a call up. */
export const DEFAULT_TIMEOUT_MS = 50_000;

export const HINTS = {
  reads: { readOnlyHint: true },
  adds: { destructiveHint: false },
  changes: { destructiveHint: true },
} satisfies Record<string, ToolAnnotations>;

interface Definition<Shape extends z.ZodRawShape, Target> {
  description: string;
  effect: keyof typeof HINTS;
  input: Shape;
  run(
    target: Target,
    input: z.output<z.ZodObject<Shape>>,
    signal: AbortSignal,
  ): Promise<CallToolResult>;
}

export type Tool = Definition<z.ZodRawShape, Offshoot>;

export const tool = <Shape extends z.ZodRawShape>(definition: Definition<Shape, Offshoot>): Tool =>
  definition;

const sandboxId = api['sandbox.get'].request.shape.id.describe(
  'From create_sandbox or list_sandboxes',
);

/** A tool that works on the sandbox `sandboxId`. */
export function sandboxTool<Shape extends z.ZodRawShape>(
  definition: Definition<Shape, SandboxHandle>,
): Tool {
  return {
    ...definition,
    input: { sandboxId, ...definition.input },
    run: (offshoot, { sandboxId, ...input }, signal) =>
      definition.run(
        offshoot.sandbox.attach(sandboxId as string),
        input as z.output<z.ZodObject<Shape>>,
        signal,
      ),
  };
}

export const timeLimit = z
  .int()
  .min(1)
  .max(24 * 3600_000);
