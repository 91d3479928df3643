# Source this to put the Rust that set-up uses first on PATH. It matters where the default cargo
# is too old, or where Ubuntu's versioned packages keep theirs in /usr/lib.

RUST_MINIMUM=1.85

# Prints the first folder that holds a cargo and a rustc that are new enough.
rust_folder() {
  for cargo in "$(command -v cargo)" "${CARGO_HOME:-${HOME:-}/.cargo}/bin/cargo" \
    "${RUSTUP_HOME:-${HOME:-}/.rustup}"/toolchains/[1s]*/bin/cargo \
    /usr/bin/cargo /usr/lib/rust-*/bin/cargo; do
    [ -x "$cargo" ] || continue
    version=$(RUSTUP_AUTO_INSTALL=0 "${cargo%/*}/rustc" --version 2>/dev/null) || continue
    if printf 'rustc %s\n%s\n' $RUST_MINIMUM "$version" | sort --version-sort --check=quiet; then
      echo "${cargo%/*}"
      return 0
    fi
  done
  return 1
}

if rust_bin=$(rust_folder) && [ "$(command -v cargo)" != "$rust_bin/cargo" ]; then
  PATH=$rust_bin:$PATH
fi
