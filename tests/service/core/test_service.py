"""The core as a transport uses it."""

import numpy as np
import pytest

from sparse8 import formats
from sparse8.errors import LimitError, TensorError
from sparse8.runtime import SparseLinear
from sparse8_service.errors import RequestError, UnknownModelError
from sparse8_service.registry.registry import Registry
from tests.layers import PAIRS, assert_same, random_input, random_state
from tests.service.calls import marked
from tests.service.core.operations import infer, upload


def test_named_arrays_go_in_and_come_out(with_service):
    async def story(service):
        state, x = random_state(6, 8), random_input(3, 8)
        await upload(service, "m", state)
        answer = await infer(service, {"input": x}, PAIRS)
        assert (answer.name, answer.version, answer.qparams["output"][1]) == ("m", 1, 131)
        assert_same(answer.outputs["output"], SparseLinear(state)(x, **PAIRS))

    with_service(story)


def test_the_core_does_not_count_on_a_transports_checks(with_service):
    async def story(service):
        with pytest.raises(RequestError, match="name is"):
            await upload(service, "../m", marked(1))
        await upload(service, "m", marked(1))
        x = np.zeros(4, np.float32)
        for inputs in {}, {"x": x}, {"input": x, "more": x}, {"input": np.zeros((), np.float32)}:
            with pytest.raises(TensorError):
                await infer(service, inputs, {})
        with pytest.raises(LimitError, match="max_output_bytes"):
            await infer(service, {"input": x}, {}, growth=2**30)

    with_service(story)


def test_every_write_but_a_names_first_settles(with_service, monkeypatch):
    settled = []

    async def settle(_):
        settled.append(True)

    async def story(service):
        await upload(service, "m", marked(1))
        assert not settled
        await upload(service, "m", marked(2))
        assert len(settled) == 1
        await service.delete("m", None)
        assert len(settled) == 2
        with pytest.raises(UnknownModelError):
            await service.delete("m", None)
        assert len(settled) == 3

    monkeypatch.setattr(Registry, "settle", settle)
    with_service(story)


def test_an_upload_is_read_with_checks_once(with_service, monkeypatch):
    scans = []

    def counted(*arguments, scan=formats.scan, **options):
        scans.append(True)
        return scan(*arguments, **options)

    async def story(service):
        await upload(service, "m", marked(7))
        answer = await infer(service, {"input": np.zeros(4, np.float32)}, {})
        assert (answer.outputs["output"].tolist(), len(scans)) == ([7], 1)

    monkeypatch.setattr(formats, "scan", counted)
    with_service(story)
