# Its makers' installer is the only source. It runs as the user, in whose home it keeps its Python.
curl -fsSL https://app.primeintellect.ai/prime-agent/install.sh --output /tmp/install.sh
runuser -u user -- env HOME=/home/user PATH="/home/user/.local/bin:$PATH" \
  npm_config_prefix=/home/user/.local sh /tmp/install.sh

ln -s /home/user/.local/bin/prime-agent /usr/local/bin/
# An installer that put it elsewhere fails the assembly.
test -x /usr/local/bin/prime-agent
