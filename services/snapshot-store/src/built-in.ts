import type { Bus } from '@offshoot/bus';
import { imageCacheCalls } from '@offshoot/contracts';
import type { ListedImage } from './describe';

/** The images that come with the platform, as image-cache last listed them. */
export class BuiltIn {
  private known: ListedImage[] | undefined;

  constructor(private readonly bus: Pick<Bus, 'call'>) {}

  async all(): Promise<ListedImage[]> {
    return this.known ?? this.refresh();
  }

  async refresh(): Promise<ListedImage[]> {
    const images = await this.bus.call(imageCacheCalls.builtIn, {});
    const unset = { source: null, createdAt: null, sizes: {} };
    this.known = images.map(({ name, image }) => ({ id: name, name, image, ...unset }));
    return this.known;
  }
}
