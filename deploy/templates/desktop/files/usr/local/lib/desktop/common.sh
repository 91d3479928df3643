# Shared by the desktop-* commands.
export DISPLAY=:0
name=${0##*/}
logs=/tmp/desktop-$(id -u)
mkdir -p "$logs"

fail() {
  echo "$name: $*" >&2
  exit 1
}

# Callers that come at once take turns, so that nothing starts twice.
exec 9<"$0"
flock 9

listening() { (: <>"/dev/tcp/127.0.0.1/$1") 2>/dev/null; }
showing() { xdotool search --onlyvisible --maxdepth 2 --limit 1 --class "$1"; }

# Usage: launch PROGRAM [ARGUMENT...]. It outlives the caller, and holds neither its output nor its turn.
launch() {
  program=${1##*/}
  setsid "$@" </dev/null >>"$logs/$program.log" 2>&1 9<&- &
}

# Usage: await CHECK [ARGUMENT...]. Waits for that, as long as the last program launched is alive.
await() {
  local began=$SECONDS
  until "$@" >/dev/null 2>&1; do
    if [ -n "${program-}" ] && ! kill -0 $! 2>/dev/null; then
      "$@" >/dev/null 2>&1 || fail "$program ended: $(tail -n 5 "$logs/$program.log")"
    fi
    ((SECONDS - began < 600)) || fail "not $* after 10 minutes. The logs are in $logs."
    # In a slow guest, frequent checks would take the time that the program needs.
    if ((SECONDS - began < 3)); then sleep 0.2; else sleep 2; fi
  done
}
