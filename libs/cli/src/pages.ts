/** The items of every page of a list. */
export async function allOf<Page extends { next: string | null }, Item>(
  ask: (after: string | undefined) => Promise<Page>,
  itemsOf: (page: Page) => Item[],
): Promise<Item[]> {
  const items: Item[] = [];
  let after: string | undefined;
  do {
    const page = await ask(after);
    items.push(...itemsOf(page));
    after = page.next ?? undefined;
  } while (after !== undefined);
  return items;
}
