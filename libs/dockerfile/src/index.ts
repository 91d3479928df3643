export { MAX_CONTEXT_BYTES, MAX_CONTEXT_ENTRIES } from './context-tar';
export {
  evaluateStage,
  settingsOf,
  startOf,
  type Action,
  type CopyAction,
  type RunAction,
  type Settings,
  type Step,
} from './evaluate';
export { IgnoreRules, MAX_IGNORE_BYTES } from './ignore';
export { packContext, type PackedContext, type PackOptions } from './pack-context';
export { parseDockerfile } from './parse';
export { hasWildcard, nameMatcher } from './pattern';
export { planBuild, type Origin, type Plan, type Stage } from './plan';
export { located, quoted } from './refusal';
export { parseSteps } from './steps';
export { nameBytes, nameText, TAR_END, tarHeader, tarPadding, type TarHeader } from './tar-writer';
export { decodeText } from './text-file';
export { applyMode, isOctalMode, type CopySource } from './values';
