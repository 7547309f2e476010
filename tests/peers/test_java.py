"""Java's own HttpClient, which by default offers to upgrade to HTTP/2."""

import json

import numpy as np

import sparse8
from tests.deployed import run
from tests.layers import random_state
from tests.service.calls import connect, request_of, upload

SOURCE = """
import java.net.URI;
import java.net.http.*;

public class Call {
    public static void main(String[] arguments) throws Exception {
        var client = HttpClient.newHttpClient();
        var body = HttpRequest.BodyPublishers.ofString(arguments[1]);
        var request = HttpRequest.newBuilder(URI.create(arguments[0])).POST(body).build();
        for (int call = 0; call < 2; call++) {
            System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}
"""


def test_a_default_client_gets_its_answers(server, tmp_path):
    state, x = random_state(8, 8), np.ones((1, 8), np.float32)
    with connect(server) as http:
        assert upload(http, "for-java", state).is_success
    (tmp_path / "Call.java").write_text(SOURCE)
    url, body = f"{server.url}/v2/models/for-java/infer", request_of(x)["content"].decode()
    answers = run("java", "Call.java", url, body, cwd=tmp_path).splitlines()
    found = np.float32([json.loads(each)["outputs"][0]["data"] for each in answers])
    np.testing.assert_array_equal(found, sparse8.SparseLinear.from_state(state)(x).repeat(2, 0))
