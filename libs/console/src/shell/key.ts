const NAME = 'offshoot.key';
const CHANGED = 'offshoot:key';

/** It is kept for this tab alone, and is never in a cookie or an address that is sent. */
export const currentKey = () => sessionStorage.getItem(NAME);

export function setKey(key: string | null): void {
  if (key === null) sessionStorage.removeItem(NAME);
  else sessionStorage.setItem(NAME, key);
  dispatchEvent(new Event(CHANGED));
}

export function onKeyChange(listener: () => void): () => void {
  addEventListener(CHANGED, listener);
  return () => removeEventListener(CHANGED, listener);
}

/** `offshoot console` puts a key in its link's fragment. */
export function takeKeyFromLink(): void {
  const key = new URLSearchParams(location.hash.slice(1)).get('key');
  if (!key) return;
  history.replaceState(null, '', '#/');
  setKey(key);
}
