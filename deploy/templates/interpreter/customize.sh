python3 -m compileall -q /usr/local/lib/python3.11/dist-packages/offshoot_*
