export { isTemporary, makeDirDurably, removeDurably, syncPath, writeDurably } from './durable';
