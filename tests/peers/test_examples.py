"""The examples that need PyTorch or tritonclient, and `compress` on PyTorch's own files."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import sparse8
from sparse8_service.cli import main
from tests.examples.running import run_example


def test_from_pytorch(server):
    from_float, from_packed = run_example("from_pytorch.py", server)
    assert from_float.startswith("float layer: 80% sparse")
    assert float(from_float.split()[-1]) < 0.1
    assert from_packed == "packed layer: 0 of 51200 outputs differ"


def test_triton_client(server):
    assert run_example("triton_client.py", server)[1:] == [
        "output: float32 [8, 128]",
        "equal to the library's: True",
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("file", "save"), [("a.pt", torch.save), ("a.safetensors", save_file)])
def test_compress_reads_a_modules_weights(tmp_path, monkeypatch, dtype, file, save):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 8))
    save(module.to(dtype).state_dict(), file)
    flags = "--layer 0 --layer 2 --activation gelu --sparsity 0 -o out.safetensors"
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["compress", file, *flags.split()])
    x = torch.randn(5, 32)
    expected = module.float()(x).detach().numpy()
    np.testing.assert_allclose(sparse8.load("out.safetensors")(x.numpy()), expected, atol=0.02)
