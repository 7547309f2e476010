import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import running_server, with_patch
from tests.service.calls import connect

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
]
# Each of hundreds of writes would wait a second for replicas that this server doesn't have.
SHORT_LEASES = "from sparse8_service.registry import leases; leases.LEASE_SECONDS = 0.05"


@pytest.fixture(scope="module")
def own_server():
    with running_server(prefix=with_patch(SHORT_LEASES)) as server:
        yield server


def test_every_body_has_a_schema_and_an_example_that_works(own_server):
    http = connect(own_server)
    paths = http.get("/openapi.json").json()["paths"]
    sent = []
    for method in ("put", "post", "get"):
        for path, operations in paths.items():
            # The text routes' examples need text models: tests/service/text runs those.
            if (operation := operations.get(method)) and "text" not in operation["tags"]:
                example = None
                if method != "get" and not path.endswith("/promote"):
                    body = operation["requestBody"]["content"]["application/json"]
                    assert "#/components/schemas/" in str(body["schema"])
                    example = body["example"]
                given = {
                    parameter["name"]: choice["value"]
                    for parameter in operation.get("parameters", ())
                    for choice in parameter.get("examples", {}).values()
                }
                query = {"to": given["to"]} if "to" in given else None
                sent.append(http.request(method, path.format(**given), params=query, json=example))
    assert len(sent) == 22
    assert [response.url for response in sent if not response.is_success] == []


@pytest.mark.parametrize("deletes", ["--exclude-method", "--include-method"])
def test_schemathesis_finds_no_server_error_and_no_undocumented_answer(
    own_server, tmp_path, deletes
):
    """Deletes come last, so that the other routes meet a model that exists."""
    (tmp_path / "schemathesis.toml").write_text(
        '[dictionaries.names]\nvalues = ["example"]\n'
        '[dictionaries.versions]\nvalues = ["1"]\n'
        "[parameters]\n"
        '"path.name" = { dictionary = "names", probability = 0.8 }\n'
        '"path.version" = { dictionary = "versions", probability = 0.8 }\n'
    )
    command = [Path(sys.executable).with_name("schemathesis"), "run"]
    options = ["--seed=8", "--max-examples=25", "--phases=examples,coverage,fuzzing"]
    options += ["--exclude-tag=text"]  # tests/peers/text runs those, with text models
    options += [f"--checks={','.join(CHECKS)}", "--suppress-health-check=all", deletes, "DELETE"]
    done = subprocess.run(
        [*command, f"{own_server.url}/openapi.json", *options],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
