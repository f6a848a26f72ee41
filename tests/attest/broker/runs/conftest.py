from tests.attest.relay.conftest import _template, stage
from tests.enclave.run.conftest import deployment, scene

__all__ = ["_template", "deployment", "scene", "stage"]
