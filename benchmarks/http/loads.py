"""Requests, sent over and over: flat out by wrk or h2load, or at a fixed rate from here."""

import base64
import http.client
import json
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import cycle
from urllib.parse import urlsplit

import grpc
import httpx
import numpy as np

from sparse8_service.grpc.messages import SERVICE, message_class

JSON_LENGTH = "Inference-Header-Content-Length"
_INFER = f"/{SERVICE}/ModelInfer"


class Load:
    def answer(self):
        with self.connect() as send:
            return self.decode(send())

    def latencies(self, rate, seconds, connections):
        """Each counts from when its request was due, so a stall counts for all that it delays."""

        def keep_schedule(first):
            found = []
            with self.connect() as send:
                send()
                for number in range(first, rate * seconds, connections):
                    due = start + number / rate
                    time.sleep(max(0, due - time.perf_counter()))
                    send()
                    found.append(time.perf_counter() - due)
            return found

        start = time.perf_counter() + 0.3
        with ThreadPoolExecutor(connections) as pool:
            return np.concatenate(list(pool.map(keep_schedule, range(connections))))


class HttpLoad(Load):
    WRK_SCRIPT = 'wrk.method = "POST"\nwrk.body = io.open("body", "rb"):read("*a")\n'

    def __init__(self, url, body, headers):
        self.url, self.body, self.headers = url, body, headers

    @classmethod
    def of(cls, server, model, x, parameters, binary=True):
        tensor = {"name": "input", "datatype": "UINT8", "shape": x.shape}
        request = {"inputs": [tensor], "parameters": parameters}
        url = f"{server.url}/v2/models/{model}/infer"
        if not binary:
            tensor["data"] = x.ravel().tolist()
            return cls(url, _compact(request), {"Content-Type": "application/json"})
        tensor["parameters"] = {"binary_data_size": x.nbytes}
        output = {"name": "output", "parameters": {"binary_data": True}}
        header = _compact(request | {"outputs": [output]})
        return cls(url, header + x.tobytes(), {JSON_LENGTH: str(len(header))})

    @contextmanager
    def connect(self):
        url = urlsplit(self.url)

        def send():
            connection.request("POST", url.path, self._next_body(), self.headers)
            response = connection.getresponse()
            body = response.read()
            if response.status != 200:
                raise SystemExit(f"a request failed: {body[:500]}")
            return response.getheader(JSON_LENGTH), body

        with closing(http.client.HTTPConnection(url.netloc, timeout=60)) as connection:
            yield send

    @staticmethod
    def decode(answer):
        length, body = answer
        if length:
            return np.frombuffer(body[int(length) :], np.uint8)
        return np.array(json.loads(body)["outputs"][0]["data"])

    def _next_body(self):
        return self.body

    def rate(self, scratch, seconds, connections):
        (scratch / "body").write_bytes(self.body)
        (scratch / "post.lua").write_text(self.WRK_SCRIPT)
        headers = [f"--header={name}: {value}" for name, value in self.headers.items()]
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "-T60", "-spost.lua", *headers]
        printed = subprocess.check_output([*command, self.url], cwd=scratch, text=True)
        if "Non-2xx" in printed or "Socket errors" in printed:
            raise SystemExit(f"some requests failed:\n{printed}")
        _wait_for_leftovers(self)
        return float(re.search(r"Requests/sec:\s*(\S+)", printed)[1])


class EmbeddingsLoad(HttpLoad):
    """One text in each request to OpenAI's route, which asks for base64 as OpenAI's client does.

    All connections draw from one rotation, so a server gains nothing by putting short texts first.
    """

    WRK_SCRIPT = """
        local bodies, sent = {}, 0
        for line in io.lines("body") do table.insert(bodies, line) end
        function request()
            sent = sent + 1
            return wrk.format("POST", nil, nil, bodies[sent % #bodies + 1])
        end
    """

    def __init__(self, server, model, texts):
        fields = {"model": model, "encoding_format": "base64"}
        bodies = [_compact(fields | {"input": text}) for text in texts]
        headers = {"Content-Type": "application/json"}
        super().__init__(f"{server.url}/v1/embeddings", b"\n".join(bodies), headers)
        self._bodies, self._rotation = bodies, cycle(bodies)

    def _next_body(self):
        return next(self._rotation)

    def embeddings(self):
        """Each text's answer. They are sent at once, so the server batches them as under load."""

        def embed(body):
            answer = client.post(self.url, content=body).raise_for_status()
            return self.decode((None, answer.content))

        with (
            httpx.Client(headers=self.headers, timeout=60) as client,
            ThreadPoolExecutor(len(self._bodies)) as pool,
        ):
            return np.stack(list(pool.map(embed, self._bodies)))

    @staticmethod
    def decode(answer):
        (item,) = json.loads(answer[1])["data"]
        return np.frombuffer(base64.b64decode(item["embedding"]), np.float32)


class GrpcLoad(Load):
    def __init__(self, server, model, x, parameters):
        self.address = server.grpc
        self.statistics = f"{server.url}/v2/models/{model}/stats"
        kinds = {float: "double_param", int: "int64_param"}
        self.message = message_class("ModelInferRequest")(
            model_name=model,
            parameters={name: {kinds[type(value)]: value} for name, value in parameters.items()},
            inputs=[{"name": "input", "datatype": "UINT8", "shape": x.shape}],
            raw_input_contents=[x.tobytes()],
        ).SerializeToString()

    @contextmanager
    def connect(self):
        with grpc.insecure_channel(
            self.address, [("grpc.use_local_subchannel_pool", 1)]
        ) as channel:
            call = channel.unary_unary(_INFER)
            yield lambda: call(self.message, timeout=60)

    @staticmethod
    def decode(answer):
        (raw,) = message_class("ModelInferResponse").FromString(answer).raw_output_contents
        return np.frombuffer(raw, np.uint8)

    def rate(self, scratch, seconds, connections):
        (scratch / "body").write_bytes(b"\0" + len(self.message).to_bytes(4) + self.message)
        headers = "--header=content-type: application/grpc", "--header=te: trailers"
        command = ["h2load", f"-c{connections}", f"-D{seconds}", "--data=body", *headers]
        before = self._successes()
        url = f"http://{self.address}{_INFER}"
        printed = subprocess.check_output([*command, url], cwd=scratch, text=True)
        _wait_for_leftovers(self)
        done, failed = map(int, re.search(r"(\d+) succeeded, (\d+) failed", printed).groups())
        # h2load cannot see a gRPC status, so the server's own count vouches for the answers.
        if failed or self._successes() - before < done:
            raise SystemExit(f"some requests failed:\n{printed}")
        return done / seconds

    def _successes(self):
        (statistics,) = httpx.get(self.statistics).json()["model_stats"]
        return statistics["inference_stats"]["success"]["count"]


def milliseconds(latencies):
    """The median and the 99th percentile."""
    return " / ".join(f"{1000 * each:.2f}" for each in np.percentile(latencies, [50, 99]))


def _wait_for_leftovers(load):
    """A run leaves requests behind, which must not take the next server's time."""
    with load.connect() as send:
        send()


def _compact(document):
    return json.dumps(document, separators=(",", ":")).encode()
