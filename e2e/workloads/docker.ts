import assert from 'node:assert/strict';
import { join } from 'node:path';
import { startStack, type Stack } from '@offshoot/testing';
import { writeDockerImage } from './docker-image';

const STEP_TIMEOUT_MS = 1200_000;

/** dockerd gives a containerd of its own 15 s to start, which an emulated guest may miss. */
const START_DOCKERD = `start() {
  log=/var/log/$1.log; : >$log; $1 >$log 2>&1 &
  until grep -q "$2" $log; do kill -0 $! || { tail -n 3 $log >&2; exit 1; }; sleep 1; done
}
start containerd 'successfully booted'; start dockerd 'API listen on'
docker info --format '{{.Driver}} {{.CgroupVersion}} {{.MemoryLimit}} {{.CPUSet}} {{.PidsLimit}}'`;

const IMPORT_BUSYBOX = `set -eo pipefail; mkdir -p root/bin; cp /bin/busybox root/bin
ln -s busybox root/bin/sh; tar -cC root . | docker import - busybox`;

/** Answers each connection with its number, which it keeps in a tmpfs, so in memory alone. */
const START_COUNTER = `docker run -d --name counter -m 64m -p 8080:80 --tmpfs /count busybox \\
  busybox nc -ll -p 80 -e sh -c 'echo >>/count/calls; busybox wc -l </count/calls'`;

/** By the bridge's address, the connection goes through NAT and not through Docker's proxy. */
const ASK_COUNTER = 'until head -n 1 </dev/tcp/172.17.0.1/8080; do sleep 1; done';

async function step<T>(claim: string, work: () => Promise<T>): Promise<T> {
  const started = performance.now();
  const result = await work();
  console.log(`ok  ${claim} (${((performance.now() - started) / 1000).toFixed(1)} s)`);
  return result;
}

async function prove(stack: Stack): Promise<void> {
  const sh = (id: string, script: string) => stack.sh(id, script, { timeoutMs: STEP_TIMEOUT_MS });
  const expect = async (id: string, script: string, output: string) =>
    assert.equal(await sh(id, script), output);

  await step('Debian with docker.io imports', async () => {
    const source = writeDockerImage(join(stack.home, 'layout'));
    await stack.cli('template', 'pull', source, '--name', 'docker');
  });
  const id = await step('a sandbox starts from it', () =>
    stack.create({ template: 'docker', memoryMib: 1024 }),
  );
  await step("the image's own modprobe works", () => sh(id, 'modprobe -a overlay br_netfilter'));
  await step('dockerd starts with overlay2 and cgroup limits', () =>
    expect(id, START_DOCKERD, 'overlay2 2 true true true'),
  );
  await step('it imports busybox', () => sh(id, IMPORT_BUSYBOX));
  await step('a container is killed at its memory limit', async () => {
    const run = 'docker run --name hog -m 32m --network none busybox busybox tail /dev/zero';
    const memory = "docker inspect --format '{{.State.ExitCode}} {{.HostConfig.Memory}}' hog";
    await expect(
      id,
      `${run}; ${memory}; dmesg | grep -c 'oom_memcg=/user/docker/'`,
      '137 33554432\n1',
    );
  });
  await step('a published port answers, through NAT and through the proxy', async () => {
    await sh(id, START_COUNTER);
    await expect(id, ASK_COUNTER, '1');
    await expect(id, 'head -n 1 </dev/tcp/127.0.0.1/8080', '2');
  });
  await step('nftables and both kinds of iptables work', async () => {
    assert.match(await sh(id, 'nft list tables; iptables-nft -t nat -S'), /ip nat\n[^]*-j DNAT/);
    const rule = '-A POSTROUTING -o none -m conntrack --ctstate NEW -j MASQUERADE';
    await sh(id, `unshare --net iptables-legacy -t nat ${rule}`);
  });
  await step('every process is inside the cgroup that a capture freezes', async () => {
    const outside = 'ps -o pid=,cgroup= --ppid 2 -p 1,2 --deselect | grep -F /..';
    await expect(id, `${outside}; ls -d /sys/fs/cgroup/docker/*/ | wc -l`, '1');
  });
  await step('the sandbox has no route off the machine', () =>
    expect(id, 'ip route show default; ip -6 route show default', ''),
  );
  await step('the container lives through a pause', async () => {
    await stack.client.call('sandbox.pause', { id });
    await stack.client.call('sandbox.resume', { id });
    await expect(id, ASK_COUNTER, '3');
  });
  await step('and goes on in a fork, apart from its parent', async () => {
    const [fork] = (await stack.client.call('sandbox.fork', { id, count: 1 })).sandboxes;
    assert(fork);
    await expect(fork.id, ASK_COUNTER, '4');
    await expect(fork.id, 'docker exec counter sh -c "echo alive"', 'alive');
    await expect(fork.id, 'docker rm -f counter', 'counter');
    await expect(id, ASK_COUNTER, '4');
  });
  await step('a container with no limit that eats all memory spares the agent', async () => {
    const run = 'docker run --rm --network none busybox busybox tail /dev/zero; echo $?';
    await expect(id, run, '137');
    await expect(id, ASK_COUNTER, '5');
  });
}

const stack = await startStack();
const interrupted = new Promise<never>((_resolve, reject) => {
  for (const signal of ['SIGINT', 'SIGTERM']) process.once(signal, () => reject(new Error(signal)));
});
try {
  await Promise.race([prove(stack), interrupted]);
} finally {
  await stack.stop();
}
