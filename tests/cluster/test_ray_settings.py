import pytest

from sparse8_service.process.settings import SHUTDOWN_SECONDS
from sparse8_service.ray_app import _build_app, app


@pytest.mark.parametrize(
    ("given", "missing", "message"),
    [
        ("SPARSE8_API_KEY", "SPARSE8_STORE", "SPARSE8_STORE is not set"),
        ("SPARSE8_STORE", "SPARSE8_API_KEY", "give --api-key"),
    ],
)
def test_a_replica_needs_a_store_and_a_key(given, missing, message, monkeypatch):
    monkeypatch.setenv(given, "something")
    monkeypatch.delenv(missing, raising=False)
    with pytest.raises(ValueError, match=message):
        _build_app()


def test_a_replica_has_as_long_to_finish_as_a_plain_server():
    config = app._bound_deployment._deployment_config
    assert config.graceful_shutdown_timeout_s == SHUTDOWN_SECONDS
