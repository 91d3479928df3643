export { isTemporary, makeDirDurably, removeDurably, syncPath, writeDurably } from './durable';
export { lockOrClose } from './lock';
