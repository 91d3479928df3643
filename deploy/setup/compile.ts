import { checkoutRoot, run } from '@offshoot/assets';
import { QUIET, withProgress } from './progress';

export async function compile(): Promise<void> {
  // RUSTFLAGS replaces the flags of .cargo/config.toml, and the agent must stay static.
  const { RUSTFLAGS } = process.env;
  const build = () =>
    run('cargo', ['build', '--release', '--locked', '--target-dir', 'target'], {
      cwd: checkoutRoot(),
      env:
        RUSTFLAGS === undefined ? {} : { RUSTFLAGS: `${RUSTFLAGS} -C target-feature=+crt-static` },
    });
  await withProgress('compiling blockd and the guest agent', build, QUIET);
}
