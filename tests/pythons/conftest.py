"""`make test-pythons` runs this folder once with each supported Python, as runner and as guest."""

import sys

import pytest
import tomli_w


@pytest.fixture(
    scope="module", params=["sim", pytest.param("gramine-direct", marks=pytest.mark.gramine)]
)
def backend(request):
    return request.param


@pytest.fixture(scope="module", autouse=True)
def _own_wheels(_isolated_environment, tmp_path_factory):
    """The Makefile puts each Python's wheels in its virtual environment."""
    uv_config = tmp_path_factory.mktemp("wheels") / "uv.toml"
    uv_config.write_text(tomli_w.dumps({"no-index": True, "find-links": [f"{sys.prefix}/wheels"]}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UV_CONFIG_FILE", str(uv_config))
        yield
