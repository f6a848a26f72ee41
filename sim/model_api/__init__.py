"""A local stand-in for OpenAI's API, over TLS, that insists on its key.

It is no model. Its replies follow from the request by the rules in `rules.py`, and its text says
so. It speaks Chat Completions (`chat.py`) and Responses (`responses.py`), whole or streamed.
"""

from sim.model_api.rules import LABEL
from sim.model_api.server import ModelApi

__all__ = ["LABEL", "ModelApi"]
