"""Requests a second under wrk, for a 3072x768 layer at 90% sparsity with uint8 in and out."""

import json
import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import httpx
import numpy as np

from benchmarks.http import peers
from benchmarks.http.layers import random_state
from sparse8 import formats
from tests import reference
from tests.servers import running_server

NAME = "ffn"
PARAMETERS = {
    "input_scale": 0.02,
    "input_zero_point": 64,
    "output_scale": 0.03,
    "output_zero_point": 128,
}
JSON_LENGTH = "Inference-Header-Content-Length"
EMPTY, MLSERVER = "an empty plain FastAPI route", "MLServer + PyTorch sparse, JSON"
TARGETS = [
    (1, "binary", EMPTY, 0.45),
    (1, "binary", MLSERVER, 4),
    (1, "JSON", MLSERVER, 2),
    (64, "binary", MLSERVER, 15),
    (64, "JSON", MLSERVER, 3),
]


@dataclass
class Load:
    """One request, sent over and over."""

    url: str
    body: bytes
    headers: dict
    rates: list = field(default_factory=list)

    @classmethod
    def of(cls, server, x, form):
        tensor = {"name": "input", "datatype": "UINT8", "shape": x.shape}
        request = {"inputs": [tensor], "parameters": PARAMETERS}
        url = f"{server.url}/v2/models/{NAME}/infer"
        if form == "JSON":
            tensor["data"] = x.ravel().tolist()
            return cls(url, _compact(request), {"Content-Type": "application/json"})
        tensor["parameters"] = {"binary_data_size": x.nbytes}
        header = _compact(request | {"parameters": PARAMETERS | {"binary_data_output": True}})
        return cls(url, header + x.tobytes(), {JSON_LENGTH: str(len(header))})

    def answer(self):
        response = httpx.post(self.url, content=self.body, headers=self.headers, timeout=60)
        response.raise_for_status()
        if JSON_LENGTH in response.headers:
            return list(response.content[int(response.headers[JSON_LENGTH]) :])
        return response.json()["outputs"][0]["data"]

    def measure(self, scratch, seconds, connections):
        (scratch / "body").write_bytes(self.body)
        script = 'wrk.method = "POST"\nwrk.body = io.open("body", "rb"):read("*a")\n'
        (scratch / "post.lua").write_text(script)
        headers = [f"--header={name}: {value}" for name, value in self.headers.items()]
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "-T60", "-spost.lua", *headers]
        printed = subprocess.check_output([*command, self.url], cwd=scratch, text=True)
        if "Non-2xx" in printed or "Socket errors" in printed:
            raise SystemExit(f"some requests failed:\n{printed}")
        self.rates.append(float(re.search(r"Requests/sec:\s*(\S+)", printed)[1]))
        # wrk leaves requests behind, which must not run on the next server's time.
        httpx.post(self.url, content=self.body, headers=self.headers, timeout=60)


def _compact(document):
    return json.dumps(document, separators=(",", ":")).encode()


def report(prefix, seconds, rounds, connections):
    state = random_state(3072, 768, 0.9)
    with (
        tempfile.TemporaryDirectory() as folder,
        peers.mlserver(prefix, scratch := Path(folder), NAME, state) as mlserver,
        peers.empty_route(prefix, scratch) as empty,
        running_server("--threads", 1, prefix=prefix) as ours,
    ):
        document = formats.write([state], "json")
        httpx.put(f"{ours.url}/v2/models/{NAME}", content=document, timeout=60).raise_for_status()
        isa = httpx.get(f"{ours.url}/v2").json()["isa"]
        loads = {}
        for rows in (1, 64):
            # PyTorch is exact only up to 127.
            x = np.random.default_rng(rows).integers(0, 128, (rows, 768), np.uint8)
            expected = reference.call(state.to_fields(), x, **PARAMETERS).ravel().tolist()
            for label, server, form in (
                ("binary", ours, "binary"),
                ("JSON", ours, "JSON"),
                (MLSERVER, mlserver, "JSON"),
            ):
                load = loads[rows, label] = Load.of(server, x, form)
                if load.answer() != expected:
                    raise SystemExit(f"batch {rows}, {label}: the answer is wrong")
        loads[1, EMPTY] = Load(f"{empty.url}/", loads[1, "binary"].body, loads[1, "binary"].headers)
        for _ in range(rounds):
            for load in loads.values():
                load.measure(scratch, seconds, connections)

    print(f"CPU path {isa}, {connections} connections, median of {rounds} runs of {seconds} s\n")
    print("| Request | Requests/s | Against | Its requests/s | Ratio | Target |")
    print("|---|--:|---|--:|--:|--:|")
    for rows, form, peer, target in TARGETS:
        rate, peer_rate = median(loads[rows, form].rates), median(loads[rows, peer].rates)
        print(
            f"| batch {rows}, {form} | {rate:,.0f} | {peer} | {peer_rate:,.0f} "
            f"| {rate / peer_rate:.2f}x | {target}x |",
            flush=True,
        )
