export { BuiltIn, loadBuiltIn } from './built-in';
