import pytest

from tests.enclave.run.serving.shop import Shop


@pytest.fixture(scope="package")
def _shop(tmp_path_factory):
    shop = Shop(tmp_path_factory.mktemp("shop"))
    with shop.opened():
        yield shop


@pytest.fixture
def shop(_shop):
    yield _shop
    _shop.end_runners()
