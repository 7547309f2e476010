"""The deployment files, as far as they can be checked with no engine or cluster."""

import sys
from pathlib import Path

import pytest
import yaml
from pydantic import ByteSize, TypeAdapter

from sparse8_service.process.memory_limit import fit_to_memory, peak_bytes
from sparse8_service.process.settings import SHUTDOWN_SECONDS, Settings
from tests.deployed import ROOT, run

TOOLS = Path(sys.executable).parent
COMPOSE = ROOT / "docker/compose.yaml"
MANIFESTS = sorted((ROOT / "docker/kubernetes").glob("*.yaml"))


def test_hadolint_passes():
    run(TOOLS / "hadolint", ROOT / "Dockerfile")


def test_compose_file_fits_its_schema():
    run(TOOLS / "check-jsonschema", "--builtin-schema", "vendor.compose-spec", COMPOSE)


@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda path: path.stem)
def test_manifest_fits_its_schema(manifest):
    # An unknown kind is only a warning, so the exit status is not enough.
    assert "passed" in run(TOOLS / "kubernetes-validate", "--strict", manifest)


def test_pod_has_settings_that_exist_and_fit():
    deployment = yaml.safe_load((ROOT / "docker/kubernetes/deployment.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    given = {
        variable["name"].removeprefix("SPARSE8_").lower(): variable.get("value", "s3://bucket")
        for variable in pod["containers"][0]["env"]
    }
    assert Settings(**given).model_fields_set >= given.keys()
    assert pod["enableServiceLinks"] is False
    assert pod["terminationGracePeriodSeconds"] > SHUTDOWN_SECONDS
    memory = pod["containers"][0]["resources"]["limits"]["memory"]
    limit = TypeAdapter(ByteSize).validate_python(f"{memory}B")
    assert peak_bytes(fit_to_memory(Settings(**given), limit)) <= limit
