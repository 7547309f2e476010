"""Two ways to build and run the image: a Docker engine, or buildah with no engine or registry."""

import json
import os
import shutil
import ssl
import tempfile
import uuid
from pathlib import Path

import psutil

from tests.deployed import ROOT, run

USER = "54321:54321"  # known to no /etc/passwd


def available():
    has_engine = "DOCKER_HOST" in os.environ or Path("/var/run/docker.sock").exists()
    return Docker if has_engine and shutil.which("docker") else Buildah


def _flags(flag, pairs, separator):
    return [f"{flag}={left}{separator}{right}" for left, right in pairs.items()]


class Docker:
    def __init__(self):
        self.name = f"sparse8-test-{uuid.uuid4().hex[:8]}"
        run("docker", "build", "--tag", self.name, ROOT)
        self.config = json.loads(run("docker", "image", "inspect", self.name))[0]["Config"]

    def command(self, arguments, env, mounts):
        """The command line that runs `arguments` in the image."""
        return [
            *("docker", "run", "--rm", "--read-only", "--network=host", "--cap-drop=ALL"),
            *_flags("--env", env, "="),
            *_flags("--volume", mounts, ":"),
            *(f"--user={USER}", "--entrypoint=", self.name, *arguments),
        ]

    def terminate(self, process):
        process.terminate()  # the client passes it on

    def close(self):
        run("docker", "image", "rm", "--force", self.name)


class Buildah:
    BASE = "localhost/sparse8-base"  # kept for the next run

    def __init__(self):
        self.name = f"sparse8-test-{uuid.uuid4().hex[:8]}"
        self._env = ("env", "BUILDAH_ISOLATION=chroot", "STORAGE_DRIVER=vfs")
        if self.BASE not in self._buildah("images", "--format={{.Name}}").split():
            self._make_base()
        self._build()
        image = json.loads(self._buildah("inspect", "--type=image", self.name))
        self.config = image["Docker"]["config"]
        self._container = self._buildah("from", "--pull-never", self.name)
        # buildah has no read-only root. With these two closed, the user can write to none of it.
        self._buildah("run", "--user=0", self._container, "chmod", "755", "/var/tmp", "/run/lock")

    def command(self, arguments, env, mounts):
        return [
            *(*self._env, "buildah", "run", f"--user={USER}"),
            *_flags("--env", env, "="),
            *_flags("--volume", mounts, ":"),
            *(self._container, "--", *arguments),
        ]

    def terminate(self, process):
        # buildah would kill the server, which is at the end of a line of its helpers.
        psutil.Process(process.pid).children(recursive=True)[-1].terminate()

    def close(self):
        self._buildah("rm", self._container)
        self._buildah("rmi", self.name)

    def _buildah(self, *arguments):
        return run(*self._env, "buildah", *arguments)

    def _make_base(self):
        """Debian with Python, from the mirror that this machine's apt uses."""
        query = ("apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian")
        mirror = run(*query).split()[:1] if shutil.which("apt-get") else []
        with tempfile.TemporaryDirectory() as root:
            Path(root).chmod(0o755)
            packages = "--include=python3,python3-venv,ca-certificates"
            run("debootstrap", "--variant=minbase", packages, "bookworm", root, *mirror)
            container = self._buildah("from", "scratch")
            self._buildah("add", container, root, "/")
            path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
            self._buildah("config", f"--env={path}", container)
            self._buildah("commit", "--rm", container, self.BASE)

    def _build(self):
        with tempfile.NamedTemporaryFile("w") as pip_conf:
            pip_conf.write(_pip_settings())
            pip_conf.flush()
            mounts = {
                pip_conf.name: "/etc/pip.conf:ro",
                ssl.get_default_verify_paths().cafile: "/etc/host-certificates.pem:ro",
            }
            self._buildah(
                *("build", "--pull-never", "--format=docker", f"--tag={self.name}"),
                *(f"--build-arg=BASE_IMAGE={self.BASE}", *_flags("--volume", mounts, ":"), ROOT),
            )


def _pip_settings():
    """Lets pip in the build reach the index that pip on this machine uses."""
    settings = {"cert": "/etc/host-certificates.pem"}
    for line in run("python3", "-m", "pip", "config", "list").splitlines():
        name, _, value = line.partition("=")
        name = name.rpartition(".")[2]
        if name in ("index-url", "trusted-host", "proxy", "default-timeout"):
            settings[name] = value.strip("'")
    return "[global]\n" + "".join(f"{name} = {value}\n" for name, value in settings.items())
