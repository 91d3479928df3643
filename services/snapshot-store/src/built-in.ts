import type { Bus } from '@offshoot/bus';
import { imageCacheCalls, type BuiltInImage } from '@offshoot/contracts';
import type { Listed, ListedImage } from './describe';

type ListedBuiltIn = ListedImage & Pick<BuiltInImage, 'aliases'>;

const listed = (builtIn: BuiltInImage): ListedBuiltIn => ({
  ...builtIn,
  id: builtIn.name,
  source: null,
  createdAt: null,
});

/** A recipe yields its names to a project's own templates, which may be older than it is. */
export const isRecipe = ({ assembled }: ListedImage) => assembled !== undefined;

/** The images that come with the platform, as image-cache last listed them. */
export class BuiltIn {
  private known: ListedBuiltIn[] | undefined;

  constructor(private readonly bus: Pick<Bus, 'call'>) {}

  async all(): Promise<ListedBuiltIn[]> {
    return this.known ?? this.refresh();
  }

  async find(name: string): Promise<ListedImage | undefined> {
    return (await this.all()).find((each) => each.name === name || each.aliases.includes(name));
  }

  async refresh(): Promise<ListedBuiltIn[]> {
    this.known = (await this.bus.call(imageCacheCalls.builtIn, {})).map(listed);
    return this.known;
  }

  /** The same template with its layers, which takes minutes at a recipe's first use. */
  async assembled<Found extends Listed>(found: Found): Promise<Found | ListedImage> {
    if (!('image' in found) || found.assembled !== false) return found;
    const made = listed(await this.bus.call(imageCacheCalls.assemble, { name: found.name }));
    this.known = this.known?.map((each) => (each.name === made.name ? made : each));
    return made;
  }
}
