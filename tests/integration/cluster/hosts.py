"""Two hosts, node0 and node1, in namespaces of their own with one link between them and no way out."""

import contextlib
import os
import signal
import subprocess

from tests.support.harness import run

# Runs a command on a host. The tests' usual choice of gloo's interface is dropped, since finding it is under test.
ENTER = """#!/bin/sh
host=$1
shift
exec ip netns exec {prefix}$host unshare --mount --uts sh -c \\
    'mount --bind {folder}/hosts /etc/hosts && hostname "$0" && exec "$@"' "$host" \\
    env -u GLOO_SOCKET_IFNAME HF_HOME={folder} "$@"
"""
NAMES = ("node0", "node1")


class Hosts:
    def __init__(self, folder):
        self.folder, self.prefix = folder, f"paceline{os.getpid()}"
        self.enter = folder / "enter"

    def on(self, number, *command):
        return [self.enter, NAMES[number], *command]

    def set_link(self, state):
        run("ip", "-n", self.prefix + NAMES[1], "link", "set", "wire", state)


@contextlib.contextmanager
def two_hosts(folder):
    hosts = Hosts(folder)
    spaces = [hosts.prefix + name for name in NAMES]
    names = ["127.0.0.1 localhost", "10.77.0.1 node0", "10.77.0.2 node1"]
    mapped = [f"::ffff:{line}-mapped" for line in names]  # torch warns unless it can look these up.
    (folder / "hosts").write_text("\n".join([*names, *mapped, ""]))
    hosts.enter.write_text(ENTER.format(prefix=hosts.prefix, folder=folder))
    hosts.enter.chmod(0o755)
    try:
        for space in spaces:
            run("ip", "netns", "add", space)
        run("ip", "link", "add", "wire", "netns", spaces[0], "type", "veth", "peer", "wire", "netns", spaces[1])
        for number, space in enumerate(spaces, start=1):
            run("ip", "-n", space, "address", "add", f"10.77.0.{number}/24", "dev", "wire")
            for link in ("lo", "wire"):
                run("ip", "-n", space, "link", "set", link, "up")
        yield hosts
    finally:
        for space in spaces:
            for pid in run("ip", "netns", "pids", space, check=False).stdout.split():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            subprocess.run(["ip", "netns", "delete", space], check=False)
