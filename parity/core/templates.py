"""Jinja2, set up so that every value is shown as text."""

from functools import cache
from importlib import resources
from typing import TYPE_CHECKING

from markupsafe import Markup

from parity.core import wording

if TYPE_CHECKING:
    import jinja2


def render(package: str, template: str, **values: object) -> str:
    """The template is in that package's `assets` folder."""
    return _environment(package).get_template(template).render(values).lstrip()


@cache
def _environment(package: str) -> "jinja2.Environment":
    import jinja2  # here, since workers make results but never render them

    def asset(name: str) -> Markup:
        return Markup((resources.files(package) / "assets" / name).read_text(encoding="utf-8"))

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package, "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: wording.printable(value) if type(value) is str else value,
    )
    environment.globals.update(symbols=wording.SYMBOLS, text=wording, asset=asset)
    return environment
