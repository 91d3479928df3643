export {
  Assembler,
  BASE_TREE,
  CannotAssemble,
  SHIPPED_FILES,
  type AssemblerOptions,
  type AssemblyWatcher,
} from './assembler';
export { AS_ROOT, isolation } from './isolation';
export { BASE, loadRecipes, type Recipe } from './recipe';
