# Wheels, because Debian's SciPy and ipykernel bring a C++ compiler, Boost and gdb with them.
site=/usr/local/lib/python3.11/dist-packages
pip install --quiet --no-compile --no-deps --only-binary :all: \
  --requirement /usr/local/share/python-data/requirements.txt
pip check

find $site/pandas $site/scipy $site/matplotlib $site/mpl_toolkits -name tests -type d -prune \
  -exec rm -r {} +
# `user` cannot write here, so what has no bytecode now would be compiled at every import.
python3 -m compileall -q -j 0 -x '/tests/|/third_party/' $site

# Python looks for this folder only as it starts, and a running kernel must find what pip puts there.
runuser -u user -- mkdir -p /home/user/.local/lib/python3.11/site-packages
# The first import lists the fonts.
runuser -u user -- python3 -c 'import matplotlib.font_manager'
