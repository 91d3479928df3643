# PID 1 once the root is in place: runs the job, and reports its status and output sizes.
PATH=/usr/sbin:/usr/bin:/sbin:/bin
. /run/job
exec </dev/null >/dev/console 2>&1

# Ports appear a moment after their driver loads.
port() {
  until [ -e "/dev/vport"*"p$1" ]; do sleep 0.1; done
  echo /dev/vport*p"$1"
}

# A port can be opened only once, so the job gets pipes, on which /dev/stdout works as usual.
mkfifo /run/stdout /run/stderr
tee "$(port 1)" </run/stdout | wc -c >/run/stdout.bytes &
stdout_pid=$!
tee "$(port 2)" </run/stderr | wc -c >/run/stderr.bytes &
stderr_pid=$!

setsid sh -c '. /run/job; run_job' >/run/stdout 2>/run/stderr &
wait $!
status=$?

# What the job left running would hold the pipes open. Those are this machine's only processes
# outside the session of PID 1 and the kernel's threads.
own_session=$(ps -o sid= -p 1)
ps -e -o pid= -o sid= | while read -r pid session; do
  [ "$session" = 0 ] || [ "$session" -eq $own_session ] || kill -KILL "$pid"
done
wait $stdout_pid $stderr_pid
echo "$status $(cat /run/stdout.bytes) $(cat /run/stderr.bytes)" >"$(port 3)"
exec sleep infinity
