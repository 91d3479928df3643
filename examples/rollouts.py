"""One step of a trainer, on the stock NATS client: a group, a patch for each member, hidden tests, rewards.

    pip install nats-py
    npx offshoot template build examples/repair --name repair
    eval "$(npx offshoot env)" && python3 examples/rollouts.py repair
"""

import asyncio
import json
import os
import sys
import uuid
from pathlib import Path

import nats

TASK = Path(__file__).parent / "repair"


class OffshootError(Exception):
    pass


async def call(connection, operation, **request):
    """With one key for all its tries, a call acts once."""
    headers = {"Authorization": f"Bearer {os.environ['OFFSHOOT_API_KEY']}", "Idempotency-Key": str(uuid.uuid4())}
    for tries_left in reversed(range(5)):
        try:
            message = await connection.request(
                f"offshoot.v1.{operation}", json.dumps(request).encode(), timeout=900, headers=headers
            )
            reply = json.loads(message.data)
        except (nats.errors.TimeoutError, nats.errors.NoRespondersError) as error:
            reply = {"ok": False, "error": {"code": "unavailable", "message": str(error), "retryable": True}}
        if reply["ok"]:
            return reply["result"]
        if not (reply["error"]["retryable"] and tries_left):
            raise OffshootError("{code}: {message}".format(**reply["error"]))
        await asyncio.sleep(1)


async def on_all(connection, group, **command):
    """Runs one command on every member, and yields each result as it comes."""
    cursor = {}
    while True:
        page = await call(connection, "group.exec", id=group["id"], **command, **cursor)
        for member in page["results"]:
            yield member
        if page["next"] is None:
            return
        cursor = {"after": page["next"]}


async def rollout(connection, member, patch):
    """Its reward, or None after a fault of the platform, which says nothing of the patch."""
    applied = await call(connection, "sandbox.exec", id=member["id"], argv=["git", "apply"], stdin=patch.read_text())
    if applied["outcome"] == "sandbox_lost":
        return None
    grade = await call(
        connection,
        "sandbox.grade",
        id=member["id"],
        argv=["python3", "-m", "pytest", "-q", "-p", "no:cacheprovider", "/grader"],
        files=[{"path": file.name, "data": file.read_text()} for file in (TASK / "hidden").glob("*.py")],
        timeoutMs=300_000,
    )
    return grade["reward"]


async def main(template):
    connection = await nats.connect(
        os.environ["OFFSHOOT_NATS_URL"],
        user=os.environ["OFFSHOOT_NATS_USER"],
        password=os.environ["OFFSHOOT_NATS_PASSWORD"],
        inbox_prefix=os.environ["OFFSHOOT_NATS_INBOX"].encode(),
    )
    # A model would write these. While it does, the members are parked, and cost nothing.
    patches = sorted((TASK / "patches").iterdir())
    group = await call(
        connection,
        "group.create",
        template=template,
        count=len(patches),
        network={"mode": "off"},
        idleMs=5000,
        budgetUsd="0.50",
    )
    try:
        async for member in on_all(connection, group, argv=["ls"]):
            print(f"member {member['index']} sees {member['result']['stdout'].split()}", file=sys.stderr)
        rewards = await asyncio.gather(*(rollout(connection, *pair) for pair in zip(group["members"], patches)))
        print(json.dumps({patch.stem: reward for patch, reward in zip(patches, rewards)}))
    finally:
        await call(connection, "group.delete", id=group["id"])
        await connection.close()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
