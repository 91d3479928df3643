# Usage: sh launch.sh VIRTIOFSD QEMU_ARGUMENT...
# Runs inside bubblewrap, whose PID namespace ends virtiofsd along with QEMU.
set -eu
virtiofsd=$1
shift

case $virtiofsd in
*/qemu/virtiofsd) options='-o source=/share,cache=always,sandbox=chroot,log_level=err' ;;
*)
  options='--shared-dir=/share --cache=always --sandbox=none --log-level=error'
  # An overlay cannot cross submounts, which newer releases announce unless told not to.
  options="$options $("$virtiofsd" --help | grep -o -m 1 -e --no-announce-submounts || true)"
  ;;
esac
"$virtiofsd" --socket-path=/run/virtiofsd.sock --rlimit-nofile=0 $options 3<&- 4<&- 5<&- 6<&- &
# The socket's file exists a moment before it listens, which the flag 00010000 shows.
until grep -q ' 00010000 .* /run/virtiofsd.sock$' /proc/net/unix; do
  kill -0 $! || exit 1
  sleep 0.02
done
exec qemu-system-x86_64 "$@"
