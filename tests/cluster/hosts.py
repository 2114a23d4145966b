"""Test hosts on this machine. Needs root, iproute2 and util-linux.

Each host has its own network, processes, /tmp, home folder and shared memory. The rest of this machine's disk,
the checkout and its environment included, is read-only to it. The bridge that joins the hosts lives in a
namespace of its own, and nothing has a default route, so no packet can leave.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

CHECKOUT = Path(__file__).parents[2]
HOME = "/home/user"
NAMESPACES = ["--net", "--mount", "--pid", "--uts", "--ipc"]
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# The first process of a host. It reaps orphans, and ends the host when the test's pipe closes, even by a crash.
BOOT = """
set -e
name=$1 disk=$2
shift 2
for shared; do
    case $shared in /tmp/* | /home/*) place=$disk$shared ;; *) place=$shared ;; esac
    mkdir -p "$place"
    mount --bind -o ro "$shared" "$place"
done
for file in hosts passwd resolv.conf; do mount --bind "$disk/etc/$file" "/etc/$file"; done
cd "$disk"
for folder in home tmp; do mount --no-canonicalize --rbind $folder /$folder; done
cd /
for folder in /dev/shm /run; do mount -t tmpfs tmpfs $folder; done
if [ -d "$disk" ]; then mount -t tmpfs -o ro tmpfs "$disk/.."; fi
mount -o remount,bind,ro /
echo "$name" > /proc/sys/kernel/hostname
ip link set lo up
echo ready
cat
exit
"""


def wait_for(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Still waiting for {what} after {seconds} s"
        time.sleep(0.2)
    return result


def _hold(*command):
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert process.stdout.readline() == "ready\n", "Test hosts need root, and a kernel with namespaces"
    return process


class Host:
    def __init__(self, name, ip, disk):
        self.name, self.ip, self.disk = name, ip, disk
        self.home = self.path(HOME)
        for folder in (self.home, disk / "tmp", disk / "etc"):
            folder.mkdir(parents=True)
        (disk / "tmp").chmod(0o1777)
        (disk / "etc/hosts").write_text(f"127.0.0.1 localhost\n{ip} {name}\n")
        (disk / "etc/resolv.conf").write_text("")
        (disk / "etc/passwd").write_text(
            f"root:*:0:0::{HOME}:/bin/bash\nsshd:*:100:65534::/run/sshd:/usr/sbin/nologin\n"
        )
        self.environment = {
            "HOME": HOME,
            "LANG": "C.UTF-8",
            "PATH": f"{Path(sys.executable).parent}:{SYSTEM_PATH}",
            "PYTHONPATH": str(CHECKOUT),
            "ORCHESTRATE_CACHE": f"{HOME}/cache",
        }
        shared = [CHECKOUT, *(Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix))]
        unshare = ["unshare", *NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
        self._holder = _hold(*unshare, "bash", "-c", BOOT, "boot", name, disk, *shared)
        (self._init,) = psutil.Process(self._holder.pid).children()
        self.pid = self._init.pid

    def path(self, inside):
        """Where the test finds a file of the host's /tmp or home folder."""
        return self.disk / str(inside).lstrip("/")

    def start(self, *command, env=(), **options):
        enter = [shutil.which("nsenter"), f"--target={self.pid}", *NAMESPACES, "env", f"--chdir={HOME}"]
        options = {"stdin": subprocess.DEVNULL, "text": True} | options
        return subprocess.Popen([*enter, *command], env=self.environment | dict(env), **options)

    def run(self, *command, check=True, timeout=300, **options):
        """The finished process. Its output goes through a file, since a daemon would hold a pipe open."""
        with (self.disk / f"output-{time.monotonic_ns()}.txt").open("w+") as output:
            status = self.start(*command, stdout=output, stderr=output, **options).wait(timeout)
            output.seek(0)
            done = subprocess.CompletedProcess(command, status, output.read())
        assert not (check and status), f"{command} on {self.name} ended with {status}:\n{done.stdout}"
        return done

    def processes(self):
        own = Path(f"/proc/{self.pid}/ns/pid").readlink()
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if Path(f"/proc/{process.pid}/ns/pid").readlink() == own:
                    found.append(process)
        return found

    def kill(self):
        """As a power cut does: the kernel ends every process of a namespace along with its first."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._init.kill()
        self._holder.communicate()


class Network(contextlib.ExitStack):
    """A context in which `add` makes hosts. Their disks are folders under `folder`."""

    def __init__(self, folder):
        super().__init__()
        assert os.geteuid() == 0, "Test hosts need root"
        self.folder, self.hosts = folder, []
        self._switch = _hold("unshare", "--net", "sh", "-c", "echo ready; exec cat")
        self.callback(self._switch.communicate)
        self._on_switch("link add bridge0 type bridge", "link set bridge0 up")

    def add(self, name):
        number = len(self.hosts) + 1
        host = Host(name, f"10.77.0.{number}", self.folder / name)
        self.hosts.append(host)
        self.callback(lambda: host._holder.returncode is None and host.kill())
        self._on_switch(
            f"link add port{number} type veth peer name eth0 netns {host.pid}",
            f"link set port{number} master bridge0 up",
        )
        host.run("ip", "address", "add", f"{host.ip}/24", "dev", "eth0")
        host.run("ip", "link", "set", "eth0", "up")
        return host

    def _on_switch(self, *commands):
        enter = ["nsenter", f"--target={self._switch.pid}", "--net"]
        subprocess.run([*enter, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
