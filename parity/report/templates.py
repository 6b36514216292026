"""Jinja2, set up so that every value is shown as text."""

from functools import cache
from pathlib import Path
from typing import Any

from markupsafe import Markup

from parity.report import text
from parity.report.matrix import SYMBOLS


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values).lstrip()


@cache
def _environment() -> Any:
    import jinja2  # here, since workers import this package only to describe a result

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("parity.report", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
    )
    environment.globals.update(symbols=SYMBOLS, text=text, asset=_asset)
    return environment


def _asset(name: str) -> Markup:
    return Markup((Path(__file__).parent / "assets" / name).read_text(encoding="utf-8"))
