#!/bin/sh
# Builds what the package holds. npm runs this for `npm pack`, and for an install from a git URL.
set -eu
# It also runs it when it installs a checkout's own dependencies, which needs none of this.
case ${npm_command:-} in
ci | install) [ "${INIT_CWD:-}" != "$PWD" ] && [ -z "${_PACOTE_NO_PREPARE_:-}" ] || exit 0 ;;
esac
exec sh deploy/setup/bootstrap.sh --package
