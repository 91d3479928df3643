import { useRef } from 'preact/hooks';
import { Problem } from '../widgets/notices';
import { call } from './api';
import { useAction } from './hooks';
import { setKey } from './key';

export function SignIn() {
  const field = useRef<HTMLInputElement>(null);
  const { run, error } = useAction();
  const submit = (event: Event) => {
    event.preventDefault();
    const key = field.current?.value.trim() ?? '';
    run(async () => {
      if (!/^[ -~]+$/.test(key)) throw new Error('a key has only ASCII characters');
      await call('sandbox.list', { limit: 1 }, undefined, key);
      setKey(key);
    });
  };
  return (
    <main class="sign-in">
      <h1>Offshoot</h1>
      <form onSubmit={submit}>
        <label for="key">API key</label>
        <input id="key" ref={field} type="password" autocomplete="off" required autofocus />
        <button class="primary">Sign in</button>
      </form>
      <Problem error={error} />
      <p class="dim">
        The key stays in this tab. <code>offshoot console</code> prints a link that signs you in.
      </p>
    </main>
  );
}
