# Runs as root inside the new system, once its packages are installed.
set -eu

useradd --uid 1000 --user-group --create-home --shell /bin/bash user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
# A lookup of the machine's name would make every sudo wait for DNS.
echo 'Defaults !fqdn' >/etc/sudoers.d/no-fqdn
chmod 0440 /etc/sudoers.d/user /etc/sudoers.d/no-fqdn

# A sandbox is disposable, so `pip install` need not protect the system's Python.
printf '[global]\nbreak-system-packages = true\n' >/etc/pip.conf

# `user` cannot write here, so what has no bytecode now would be compiled at every import.
python3 -m compileall -q /usr/lib/python3.11 /usr/lib/python3
