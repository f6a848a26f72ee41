"""podman with a store of its own, and enough of a kubelet to run a pod's spec on it."""

import os
import re
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from enclave.base.leftovers import temporary_folder
from tests.tools import tool

# Every pod gets this one range, which stands in for the kubelet's id-mapped volumes.
FIRST_POD_ID = 200_000
USER = 65532


class Podman:
    def __init__(self, folder, cgroup):
        self.folder, self._cgroup = folder, cgroup
        settings = folder / "containers.conf"
        settings.write_text('[containers]\ndefault_ulimits = []\n[engine]\nlock_type = "file"\n')
        self._env = {"PATH": f"{os.environ['PATH']}:/usr/sbin", "CONTAINERS_CONF": str(settings)}
        runc = shutil.which("runc", path=self._env["PATH"]) or tool("runc")
        self._words = [tool("podman"), f"--runtime={runc}", "--cgroup-manager=cgroupfs"]
        self._words += ["--events-backend=none"]
        for flag in ("root", "runroot", "tmpdir", "network-config-dir"):
            self._words.append(f"--{flag}={folder / flag}")

    def __call__(self, *words):
        command = [*self._words, *map(str, words)]
        return subprocess.run(command, env=self._env, capture_output=True, text=True)

    def load(self, layout, name):
        link = self.scratch() / "layout"  # podman names an image after its path, in lower case
        link.symlink_to(layout)
        done = self("pull", "--quiet", f"oci:{link}:{name}")
        assert done.returncode == 0, done.stderr
        return done.stdout.split()[-1]

    def run(self, *words, network="none"):
        own = ["--pull=never", "--cgroups=no-conmon", f"--cgroup-parent={self._cgroup}"]
        own += ["--log-driver=k8s-file", "--http-proxy=false", f"--network={network}"]
        return self("run", *own, *([] if "--detach" in words else ["--rm"]), *words)

    def scratch(self, owner=0, mode=0o755):
        folder = self.folder / os.urandom(4).hex()
        folder.mkdir()
        os.chown(folder, owner, owner)
        folder.chmod(mode)
        return folder

    @contextmanager
    def serving(self, *words):
        """Yield a broker's container. Others join its network, which leads nowhere else."""
        done = self.run("--detach", *words)
        assert done.returncode == 0, done.stderr
        name = done.stdout.strip()
        try:
            while "Listening on" not in self("logs", name).stdout:
                running = self("inspect", "-f={{.State.Running}}", name).stdout == "true\n"
                assert running, self("logs", name).stderr
                time.sleep(0.2)
            yield name
        finally:
            self("rm", "--force", "--time=0", name)


@contextmanager
def running_podman():
    if os.geteuid():
        pytest.skip("these tests map users and own files as a kubelet does, which takes root")
    # Open to the pods' users, short enough for a socket, and fit to be part of an image's name.
    own_folder = temporary_folder("enclave-oci-", Path("/tmp"), containers=True)
    with own_folder as folder, ExitStack() as stack:
        folder.chmod(0o755)
        podman = Podman(folder, cgroup=folder.name)
        stack.callback(podman, "rm", "--all", "--force", "--time=0")
        yield podman


class Node:
    """Runs each container with the image, command, identity, limits and volumes of its spec."""

    def __init__(self, podman, name, image, *, secrets, seccomp=None, claims=None):
        self._podman, self._name, self._image = podman, name, image
        self._secrets, self._seccomp, self._claims = secrets, seccomp, claims or {}
        self.host_paths = {}

    def run(self, pod, *extra, network):
        """Return each container's outcome by its name, up to the first that fails."""
        volumes, outcomes = self.volumes(pod), {}
        for container in (*pod.get("initContainers", ()), *pod["containers"]):
            words = self.words(pod, container, volumes)
            done = outcomes[container["name"]] = self._podman.run(*extra, *words, network=network)
            if done.returncode:
                break
        return outcomes

    def volumes(self, pod):
        root = 0 if pod.get("hostUsers", True) else FIRST_POD_ID
        group = root + pod["securityContext"]["fsGroup"]
        return {volume["name"]: self._volume(volume, root, group) for volume in pod["volumes"]}

    def words(self, pod, container, volumes):
        env = {}
        for variable in container.get("env", ()):
            field = variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
            env[variable["name"]] = self._name if field == "spec.nodeName" else variable["value"]
        words = [f"--env={name}={value}" for name, value in env.items()]
        words += self._security(pod, pod["securityContext"] | container["securityContext"])
        limits = container["resources"].get("limits", {})
        if memory := limits.get("memory"):
            words.append(f"--memory={memory.removesuffix('i')}")
        if cpu := limits.get("cpu"):
            words.append(f"--cpus={int(cpu[:-1]) / 1000 if cpu.endswith('m') else cpu}")
        for mount in container["volumeMounts"]:
            mode = "ro" if mount.get("readOnly") else "rw"
            words.append(f"--volume={volumes[mount['name']]}:{mount['mountPath']}:{mode}")
        command = container.get("command", [])
        words += [f"--entrypoint={word}" for word in command[:1]]
        args = [expand(word, env) for word in (*command[1:], *container.get("args", ()))]
        return [*words, self._image, *args]

    def _security(self, pod, context):
        words = [f"--user={context['runAsUser']}:{context['runAsGroup']}"]
        if not pod.get("hostUsers", True):
            words += [f"--{kind}map=0:{FIRST_POD_ID}:65536" for kind in ("uid", "gid")]
        if context["readOnlyRootFilesystem"]:
            words += ["--read-only", "--read-only-tmpfs=false"]
        if context.get("privileged"):
            return [*words, "--privileged"]
        for change, names in context["capabilities"].items():
            words += [f"--cap-{change}={name}" for name in names]
        seccomp = {"Unconfined": "unconfined", "Localhost": self._seccomp, "RuntimeDefault": None}
        profile = seccomp[context["seccompProfile"]["type"]]
        options = {
            "no-new-privileges": not context["allowPrivilegeEscalation"],
            "unmask=ALL": context.get("procMount") == "Unmasked",
            f"seccomp={profile}": profile,
        }
        return [*words, *(f"--security-opt={name}" for name, on in options.items() if on)]

    def _volume(self, volume, root, group):
        if path := volume.get("hostPath", {}).get("path"):
            return self.host_paths.setdefault(path, self._podman.scratch(root))
        claim = volume.get("persistentVolumeClaim", {}).get("claimName")
        folder = self._claims[claim] if claim else self._podman.scratch()
        if secret := volume.get("secret"):
            for name, content in self._secrets[secret["secretName"]].items():
                (folder / name).write_text(content)
                os.chown(folder / name, root, group)
                (folder / name).chmod(secret["defaultMode"])
        os.chown(folder, root, group)
        folder.chmod(0o2777 if "emptyDir" in volume else 0o2775)
        return folder


def expand(word, env):
    """As the kubelet does."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1], m[0]) if m[1] else "$", word)
