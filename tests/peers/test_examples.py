"""The examples that need PyTorch or tritonclient, and `compress` on PyTorch's own files."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn.utils import prune

import sparse8
from sparse8_cli import main
from tests.examples.running import run_example


def compress(file, flags):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["compress", file, *flags.split(), "-o", "out.safetensors"])
    return sparse8.load("out.safetensors")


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
    model = compress(file, "--layer 0 --layer 2 --activation gelu --sparsity 0")
    x = torch.randn(5, 32)
    expected = module.float()(x).detach().numpy()
    np.testing.assert_allclose(model(x.numpy()), expected, atol=0.02)


def test_compress_keeps_the_mask_of_torch_prune(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(32, 64))
    prune.ln_structured(module[0], "weight", amount=0.5, n=2, dim=0)
    torch.save(module.state_dict(), "pruned.pt")
    (layer,) = compress("pruned.pt", "--layer 0").layers
    x = torch.randn(5, 32)
    assert layer.sparsity == 0.5
    np.testing.assert_allclose(layer(x.numpy()), module(x).detach().numpy(), atol=0.03)
