"""What a Python program does with E2B's SDK, sync and async. It prints what it saw, as JSON."""

import asyncio
import json
import sys
import time
import urllib.request

from e2b import (
    AsyncSandbox,
    CommandExitException,
    FileNotFoundException,
    PtySize,
    Sandbox,
    SandboxQuery,
    Secret,
    Template,
    Volume,
)


def failure(attempt):
    try:
        attempt()
    except Exception as error:
        return error


def sync():
    seen = {}
    with Sandbox.create(envs={"WHO": "sync"}, metadata={"a b": "c&d"}) as sandbox:
        seen["run"] = sandbox.commands.run("echo $WHO $USER é").stdout
        error = failure(lambda: sandbox.commands.run("echo no >&2; exit 3"))
        seen["exit"] = [isinstance(error, CommandExitException), error.exit_code, error.stderr]

        sandbox.files.make_dir("watched")
        watch = sandbox.files.watch_dir("watched")
        sandbox.files.write_files([{"path": "watched/é", "data": b"\x00\xff"}, {"path": "b", "data": "text"}])
        events = []
        while not events:
            events = watch.get_new_events()
            time.sleep(0.02)
        watch.stop()
        seen["watch"] = [events[0].name, events[0].type.value]
        seen["files"] = [list(sandbox.files.read("watched/é", format="bytes")), sandbox.files.get_info("b").size]
        seen["missing"] = isinstance(failure(lambda: sandbox.files.read("none")), FileNotFoundException)
        seen["signed"] = urllib.request.urlopen(sandbox.download_url("b")).read().decode()

        terminal = sandbox.pty.create(PtySize(rows=10, cols=77))
        sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
        output = []
        terminal.wait(on_pty=output.append)
        seen["pty"] = b"10 77" in b"".join(output)

        sandbox.pause()
        listed = Sandbox.list(SandboxQuery(metadata={"a b": "c&d"})).next_items()
        seen["listed"] = [(each.sandbox_id == sandbox.sandbox_id, each.state.value) for each in listed]
        sandbox.connect()
        seen["info"] = [sandbox.get_info().state.value, sandbox.get_info().memory_mb]

    volume = Volume.create("python")
    volume.write_file("/note", "kept")
    seen["volume"] = [each.path for each in volume.list("/")]
    Volume.destroy(volume.volume_id)
    seen["secret"] = Secret.fill(Secret.create("Python", "a long value"))

    Template.build(Template(file_context_path=sys.argv[1]).from_template("web:v1"), "python")
    Template.assign_tags("python", "stable")
    with Sandbox.create("python:stable") as heir:
        seen["inherited"] = [heir.files.exists("/tmp/started"), heir.get_info().memory_mb]
    seen["tags"] = [each.tag for each in Template.get_tags("python")]
    return seen


async def concurrent():
    seen = {}
    async with await AsyncSandbox.create() as sandbox:
        events = asyncio.Queue()
        watch = await sandbox.files.watch_dir("/tmp", events.put_nowait)
        await sandbox.files.write("/tmp/note", "before the fork")
        seen["watch"] = (await events.get()).name
        await watch.stop()

        reader = await sandbox.commands.run("head -n 1", background=True, stdin=True)
        [fork] = await sandbox.fork(timeout=300)
        await sandbox.commands.send_stdin(reader.pid, "parent\n")
        twin = await fork.commands.connect(reader.pid)
        await fork.commands.send_stdin(reader.pid, "child\n")
        seen["forked"] = [each.stdout for each in await asyncio.gather(reader.wait(), twin.wait())]
        seen["file"] = await fork.files.read("/tmp/note")
        seen["killed"] = [await fork.kill(), await fork.kill(), await fork.is_running()]
    return seen


print(json.dumps({"sync": sync(), "async": asyncio.run(concurrent())}))
