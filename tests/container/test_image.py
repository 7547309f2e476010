"""The real Dockerfile, built and run as a user id that the image has never heard of."""

import platform
import shutil
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import pytest

from sparse8_client import Client
from tests.container import engines
from tests.deployed import Job, NetworkJob, free_port, run, wait_until_ready

pytestmark = pytest.mark.timeout(1200)  # the first test builds the image
KEY = "container-key"
AUTH = {"Authorization": f"Bearer {KEY}"}
PREFIX = "/opt/sparse8"


class Container:
    """The image with one volume for its store, which outlives each run."""

    def __init__(self, engine, directory):
        self.engine = engine
        self.serve = [*engine.config["Entrypoint"], *engine.config["Cmd"]]
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.env = {"SPARSE8_HOST": "127.0.0.1", "SPARSE8_PORT": port, "SPARSE8_API_KEY": KEY}
        self.mounts = {directory / "tmp": "/tmp", directory / "data": "/data"}
        for folder in self.mounts:
            folder.mkdir()
            folder.chmod(0o777)

    def command(self, *arguments):
        return self.engine.command(arguments, self.env, self.mounts)

    def healthy(self):
        check = self.engine.config["Healthcheck"]["Test"][1:]
        return subprocess.run(self.command(*check), capture_output=True).returncode == 0

    def has_compiled(self):
        return "sparse8" in run(*self.command("ls", "/tmp")).split()  # the cache of kernels

    @contextmanager
    def serving(self):
        with subprocess.Popen(self.command(*self.serve)) as process:
            try:
                wait_until_ready(self.url, process)
                with Client(self.url, KEY) as client:
                    yield client
            finally:
                if process.poll() is None:
                    self.engine.terminate(process)
        assert process.returncode == 0


@pytest.fixture(scope="module")
def engine():
    with closing(engines.available()()) as built:
        yield built


@pytest.fixture
def container(engine, tmp_path):
    return Container(engine, tmp_path)


@pytest.mark.parametrize("kind", [Job, NetworkJob])
def test_a_model_outlives_the_container(container, kind):
    job = kind("kept")
    with container.serving() as client:
        job.upload(client)
        job.check(client)
    with container.serving() as client:
        job.check(client)
    assert not container.has_compiled()


def test_health_check_follows_the_server(container):
    with container.serving():
        assert container.healthy()
    assert not container.healthy()


def test_only_the_store_and_tmp_are_writable(container):
    container.mounts = {}
    script = "find / -xdev -writable ! -type l 2>/dev/null; ls -ld /data"
    *writable, store = run(*container.command("sh", "-c", script)).splitlines()
    assert set(writable) <= {"/tmp", "/data"}
    assert store.startswith("drwxrwxrwx")


def test_default_user_is_not_root(engine):
    assert int(engine.config["User"].partition(":")[0]) > 0


def test_it_will_not_listen_to_the_world_without_a_key(container):
    container.env = {}
    done = subprocess.run(container.command(*container.serve), capture_output=True, text=True)
    assert done.returncode != 0
    assert "--api-key" in done.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the CPU models are x86")
@pytest.mark.parametrize(("cpu", "isa"), [("Haswell", "avx2"), ("Nehalem", "portable")])
def test_it_serves_on_another_cpu_without_compiling(container, cpu, isa):
    qemu = shutil.which("qemu-x86_64-static")
    assert qemu, "install qemu-user-static"
    container.mounts[Path(qemu)] = "/tmp/qemu:ro"
    job = Job("emulated")
    container.serve[:1] = [
        "/tmp/qemu",
        "-cpu",
        cpu,
        f"{PREFIX}/bin/python",
        f"{PREFIX}/bin/sparse8",
    ]
    with container.serving() as client:
        assert httpx.get(f"{container.url}/v2", headers=AUTH).json()["isa"] == isa
        job.upload(client)
        job.check(client)
    assert not container.has_compiled()
