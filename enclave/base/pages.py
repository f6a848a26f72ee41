"""Renders the HTML and SVG that we write: single files, which load nothing and run nothing."""

import jinja2
from markupsafe import Markup

from attest.base.text import printable


def _without_control_characters(value: object) -> object:
    """XML allows none, and they can disguise text. Markup is what our own macros produced."""
    return value if isinstance(value, Markup) else printable(str(value))


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("enclave", "."),
    autoescape=True,
    finalize=_without_control_characters,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def render(template: str, **values: object) -> str:
    """Fill in a template, named by its path under `enclave/`. Every value is escaped."""
    return _ENVIRONMENT.get_template(template).render(values)
