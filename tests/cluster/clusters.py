"""The files in docker/, run by the real programs. Ports are fixed: the network is ours alone."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import yaml

from tests.deployed import ROOT, answers, run, wait_for, wait_until_ready

BIN = Path(sys.executable).parent
API_KEY, INFER_KEY = "cluster-api-key", "cluster-infer-key"
REPLICAS = {"replica-1:8000": "127.0.0.1:8001", "replica-2:8000": "127.0.0.1:8002"}


def adapted(name, changes):
    """A file of docker/, with the given pieces of its text replaced."""
    text = (ROOT / "docker" / name).read_text()
    for old, new in changes.items():
        assert old in text, f"{name} no longer has {old}"
        text = text.replace(old, new)
    return text


SERVICES = yaml.safe_load(adapted("compose.yaml", {"//s3:": "//127.0.0.1:", "$$": "$"}))["services"]
SECRETS = {
    "SPARSE8_API_KEY": API_KEY,
    "SPARSE8_INFER_KEY": INFER_KEY,
    "AWS_SECRET_ACCESS_KEY": "cluster-s3-secret",
}


class Processes:
    """Programs with a directory and an environment in common."""

    def __init__(self, service):
        self._directory = TemporaryDirectory(prefix="sparse8-")  # short: it holds Unix sockets
        self.directory = Path(self._directory.name)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "RAY_"))}
        self.env = inherited | SERVICES[service]["environment"] | SECRETS
        self._started = []

    def spawn(self, *command):
        self._started.append(subprocess.Popen(command, env=self.env, cwd=self.directory))
        return self._started[-1]

    def family(self):
        """Every running process that came from `spawn`."""
        roots = [psutil.Process(each.pid) for each in self._started if each.poll() is None]
        return [member for root in roots for member in (root, *root.children(recursive=True))]

    def close(self):
        family = self.family()
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(family, timeout=60)
        self._directory.cleanup()


class S3(Processes):
    def __init__(self):
        super().__init__("s3")

    def start(self):
        command = SERVICES["s3"]["entrypoint"] + SERVICES["s3"]["command"]
        quick = ("-master.electionTimeout=1s", "-volume.minFreeSpace=1MiB")
        self._server = self.spawn(*command, f"-dir={self.directory}", *quick)
        wait_for(lambda: answers(SERVICES["s3"]["healthcheck"]["test"][-1]), self._server)
        run(*SERVICES["bucket"]["entrypoint"], *SERVICES["bucket"]["command"], env=self.env)

    def stop(self):
        self._server.kill()
        self._server.wait()


class Nginx(Processes):
    """Two plain replicas behind nginx, as in the Compose file."""

    url = "http://127.0.0.1:8000"
    retries_requests = True

    def __init__(self):
        super().__init__("replica-1")
        self._replicas = {}

    def start(self):
        self.heal()
        temporary = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        config = self.directory / "nginx.conf"
        config.write_text(
            "daemon off; user root; pid nginx.pid; events {} http { access_log off;"
            + "".join(f"{kind}_temp_path {kind};" for kind in temporary)
            + adapted("nginx.conf", REPLICAS)
            + "}"
        )
        nginx = self.spawn("nginx", "-e", "stderr", "-p", self.directory, "-c", config)
        wait_until_ready(self.url, nginx)

    def replicas(self):
        return list(self._replicas.values())

    def heal(self):
        """Start the replicas that are not running, as Compose would."""
        for address in REPLICAS.values():
            if address not in self._replicas or self._replicas[address].poll() is not None:
                port = address.partition(":")[2]
                self._replicas[address] = self.spawn(BIN / "sparse8", "serve", "--port", port)
            wait_until_ready(f"http://{address}", self._replicas[address])


class Ray(Processes):
    """Two Ray nodes of one CPU each, so that each holds one replica."""

    url = "http://127.0.0.1:8000"
    retries_requests = False

    def __init__(self):
        super().__init__("replica-1")
        self.env |= {
            "SPARSE8_STORE": "s3://models/ray",
            "HOME": str(self.directory),
            "XDG_CACHE_HOME": str(Path.home() / ".cache"),
            "RAY_TMPDIR": str(self.directory),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Spread even a single caller's requests over both replicas.
            "RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING": "0",
            "RAY_SERVE_QUEUE_LENGTH_CACHE_TIMEOUT_S": "0",
        }
        # Even with its statistics off, Ray asks the clouds' metadata services unless told this.
        (self.directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")

    def start(self):
        run(BIN / "ray", "get-auth-token", "--generate", env=self.env)
        head = self._node(1, "--head", "--port=6379", "--include-dashboard=false")
        wait_for(lambda: self._running("raylet"), head)
        worker = self._node(2, "--address=127.0.1.1:6379")
        config = self.directory / "serve.yaml"
        config.write_text(adapted("ray-serve.yaml", {"EveryNode": "HeadOnly"}))  # one port 8000
        serve = self.spawn(BIN / "serve", "run", "--address=127.0.1.1:6379", config)
        wait_until_ready(self.url, head, worker, serve)

    def replicas(self):
        return self._running("ray::ServeReplica")

    def heal(self):
        """Ray replaces a dead replica by itself."""

    def _node(self, number, *flags):
        # The nodes share a network, so each gets ports of its own, below the ephemeral range.
        first = 20000 + 1000 * number
        ports = (
            *("node-manager-port", "object-manager-port", "metrics-export-port"),
            *("dashboard-agent-listen-port", "dashboard-agent-grpc-port"),
            *("runtime-env-agent-port", "min-worker-port"),
        )
        return self.spawn(
            *(
                BIN / "ray",
                "start",
                "--block",
                "--num-cpus=1",
                f"--node-ip-address=127.0.1.{number}",
            ),
            *(f"--{name}={port}" for port, name in enumerate(ports, first)),
            *(f"--max-worker-port={first + 999}", "--object-store-memory=200000000", *flags),
        )

    def _running(self, title):
        found = []
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                if title in "".join(process.cmdline()[:1]):
                    found.append(process)
        return found
