"""Call a sparse8 server with NVIDIA's tritonclient, unmodified. Start `sparse8 serve` first."""

import os

import numpy as np
import tritonclient.http as triton

import sparse8
from sparse8_client import Client

URL = os.environ.get("SPARSE8_URL", "http://127.0.0.1:8000")
KEY = os.environ.get("SPARSE8_API_KEY")

random = np.random.default_rng(0)
layer = sparse8.compress(random.standard_normal((128, 64)), sparsity=0.8)
with Client(URL, KEY) as client:  # Triton's protocol has no upload
    client.upload("triton-example", layer)

scheme, address = URL.split("://")
headers = {"Authorization": f"Bearer {KEY}"} if KEY else None
x = random.standard_normal((8, 64), np.float32)
tensor = triton.InferInput("input", list(x.shape), "FP32").set_data_from_numpy(x)

with triton.InferenceServerClient(address, ssl=scheme == "https") as server:
    print("inputs:", server.get_model_metadata("triton-example", headers=headers)["inputs"])
    answer = server.infer(
        "triton-example", [tensor], parameters={"activation": "relu"}, headers=headers
    )

y = answer.as_numpy("output")
print(f"output: {y.dtype} {list(y.shape)}")
print("equal to the library's:", np.array_equal(y, layer(x, activation="relu")))
