"""HTML pages in one file, which load nothing and run nothing."""

import html
from collections.abc import Iterable

from attest.base.text import printable

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 960px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.6rem; margin-bottom: .2rem }
h2 { font-size: 1.15rem; margin: 2rem 0 .6rem }
p { color: #5b6675; margin: .4rem 0 }
.scroll { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-size: 14px; margin: .5rem 0 }
th, td { padding: .25rem .6rem; text-align: left; vertical-align: top }
th { color: #5b6675; font-weight: 600 }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }
.bad { color: #b42318; font-weight: 600 }"""


def escape(text: str) -> str:
    return html.escape(printable(text))  # XML admits no control character


def document(title: str, style: str, body: Iterable[str]) -> str:
    """`title` is text. `style` and `body` go in as they are."""
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            '<meta http-equiv="Content-Security-Policy" '
            "content=\"default-src 'none'; style-src 'unsafe-inline'\">",
            f"<title>{escape(title)}</title>\n<style>{_STYLE}{style}</style>",
            *body,
            "</html>\n",
        ]
    )
