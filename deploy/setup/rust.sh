# Sourced by bootstrap.sh: provides Rust, from rustup if the machine has it, else from apt.

rust_ready() {
  . deploy/setup/rust-path.sh
  [ -n "$rust_bin" ] || return 1
  $for_tests || return 0
  cargo fmt --version >/dev/null 2>&1 && cargo clippy --version >/dev/null 2>&1
}

install_rust_by_rustup() {
  if [ -z "$rust_bin" ]; then
    say "installing Rust $RUST_MINIMUM with rustup, beside any other version"
    "$1" toolchain install $RUST_MINIMUM --profile minimal --no-self-update
    rust_ready && return 0
  fi
  say 'installing rustfmt and clippy with rustup'
  "$1" component add --toolchain "$(basename "$(rustc --print sysroot)")" rustfmt clippy
}

# Debian 13's plain packages are new enough. Debian 12 has `-web` ones, and Ubuntu `-1.NN` ones.
install_rust_by_apt() {
  prepare_apt "Rust $RUST_MINIMUM or newer$($for_tests && echo ', with rustfmt and clippy')"
  suffixes=$(apt-cache pkgnames rustc-1. | sed -n 's/^rustc\(-1\.[0-9]*\)$/\1/p' | sort -V)
  for suffix in '' -web $suffixes; do
    candidate=$(LC_ALL=C apt-cache policy "rustc$suffix" | sed -n 's/^ *Candidate: \([0-9]\)/\1/p')
    dpkg --compare-versions "${candidate:-0}" ge $RUST_MINIMUM || continue
    if $for_tests; then
      apt_install "rustc$suffix" "cargo$suffix" "rustfmt$suffix" "rust$suffix-clippy"
    else
      apt_install "rustc$suffix" "cargo$suffix"
    fi
    return 0
  done
  die "apt has no Rust $RUST_MINIMUM or newer. Install rustup and run this again"
}

ensure_rust() {
  rust_ready && return 0
  rustup=$(PATH=$PATH:${CARGO_HOME:-${HOME:-}/.cargo}/bin command -v rustup) || rustup=
  # rustup cannot add components to a Rust that apt installed.
  if [ -n "$rustup" ] && { [ -z "$rust_bin" ] || ! rustc --print sysroot | grep -q '^/usr\(/lib\|$\)'; }; then
    install_rust_by_rustup "$rustup"
  else
    install_rust_by_apt
  fi
  rust_ready || die "Rust $RUST_MINIMUM or newer is still not usable"
}
