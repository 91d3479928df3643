import { useEffect, useState } from 'preact/hooks';

export const hrefOf = (...parts: string[]) => `#/${parts.map(encodeURIComponent).join('/')}`;
export const goTo = (...parts: string[]) => void (location.hash = hrefOf(...parts));

/** A `goTo` for the end of slow work. It does nothing if the user has gone elsewhere by then. */
export function leadFromHere(): typeof goTo {
  const here = location.hash;
  return (...parts) => (location.hash === here ? goTo(...parts) : undefined);
}

function current(): string[] {
  try {
    return location.hash.slice(2).split('/').filter(Boolean).map(decodeURIComponent);
  } catch {
    // A malformed address leads to the first page.
    return [];
  }
}

export function useRoute(): string[] {
  const [route, setRoute] = useState(current);
  useEffect(() => {
    const follow = () => setRoute(current());
    addEventListener('hashchange', follow);
    follow();
    return () => removeEventListener('hashchange', follow);
  }, []);
  return route;
}
