# Debian 12's Node is too old for the agents, so this takes conda-forge's. Rattler is the conda
# project's installer, and is not kept.
pip install --quiet --only-binary :all: --target /tmp/rattler py-rattler==0.30.0
PYTHONPATH=/tmp/rattler HOME=/tmp python3 - <<'PYTHON'
from asyncio import run
from rattler import VirtualPackage, install, solve

packages = run(solve(["conda-forge"], ["nodejs==24.16.0"], virtual_packages=VirtualPackage.detect()))
run(install(packages, "/opt/node", show_progress=False))
PYTHON

ln -s /opt/node/bin/node /opt/node/bin/npm /opt/node/bin/npx /usr/local/bin/
npm config set --global prefix /usr/local
ln -s /usr/bin/fdfind /usr/local/bin/fd
