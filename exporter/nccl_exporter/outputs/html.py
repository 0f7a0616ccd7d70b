"""What the HTML report and the responder's pages share. A page's policy lets only its own script and style run."""

import base64
import hashlib
from importlib.resources import files

import jinja2
from markupsafe import Markup

from nccl_exporter.outputs.words import capitalised
from nccl_exporter.text import printable, utc


def render(template: str, *, styles: tuple[str, ...], script: str | None = None, **values: object) -> str:
    """The files are named from the package's root."""
    style, code = Markup("".join(map(_asset, styles))), Markup(_asset(script) if script else "")
    policy = f"default-src 'none'; base-uri 'none'; script-src {_digest(code)}; style-src {_digest(style)}"
    return _TEMPLATES.get_template(template).render(values, style=style, script=code, policy=policy)


def _asset(name: str) -> str:
    return files("nccl_exporter").joinpath(name).read_text("utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _printable(value: object) -> object:
    """Escaping leaves control characters, such as those that reverse the direction of text."""
    return printable(value, 2**20) if isinstance(value, str) and not isinstance(value, Markup) else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FunctionLoader(_asset),
    autoescape=True,
    finalize=_printable,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["utc"] = utc
_TEMPLATES.filters["capitalised"] = capitalised
_TEMPLATES.filters["grouped"] = "{:,}".format
