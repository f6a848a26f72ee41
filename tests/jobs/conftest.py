from tests.relay.conftest import _template, stage
from tests.run.conftest import deployment, scene

__all__ = ["_template", "deployment", "scene", "stage"]
