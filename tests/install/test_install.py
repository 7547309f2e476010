"""The ways to install sparse8, each into a new environment outside the checkout.

The git URL and the clone hold what is committed; the wheel is built from the working tree. They
share the user's kernel cache: it is the container's build that compiles from an installed package.
"""

import json
import sys

import pytest

from sparse8_client import Client
from tests import readme
from tests.deployed import ROOT, Job, NetworkJob, run
from tests.servers import running_server

pytestmark = pytest.mark.timeout(1200)

PACKAGES = {"sparse8", "sparse8_cli", "sparse8_client", "sparse8_service"}
TOP_LEVEL = """
import importlib.metadata
print(*{file.parts[0] for file in importlib.metadata.files("sparse8")})
"""


def wheel(directory):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", directory, ROOT)
    return next(directory.glob("sparse8-*.whl"))


def git_url(directory):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_base_install_serves(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--no-compile", source(tmp_path))

    installed = {each["name"] for each in json.loads(run("env/bin/pip", "list", "--format=json"))}
    assert "sparse8" in installed
    assert not installed & {"torch", "ray"}
    names = run("env/bin/python", "-c", TOP_LEVEL).split()
    assert set(filter(str.isidentifier, names)) == PACKAGES

    monkeypatch.setattr("tests.servers.COMMAND", [tmp_path / "env/bin/sparse8", "serve"])
    with running_server() as server, Client(server.url) as client:
        for job in Job("layer"), NetworkJob("network"):
            job.upload(client)
            job.check(client)


def test_the_readme_works_in_a_fresh_clone(tmp_path):
    run("git", "clone", ROOT, tmp_path / "clone")
    readme.follow(tmp_path / "clone")
