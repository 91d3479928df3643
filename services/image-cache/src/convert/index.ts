export { Converter, MAX_LAYERS, type ConverterOptions, type LayerSource } from './converter';
