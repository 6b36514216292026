"""A part, a rewrite or a mutant is a class that overrides some methods of `Recipe`."""

import functools
import importlib


class Change:
    """`when` takes a job's features, and says whether the change can be made to it."""

    def __init_subclass__(cls, area="", when=lambda f: True):
        cls.area, cls.fits = area, staticmethod(when)


class Part(Change):
    """Made to both sides. A job has at most one for each area."""


class Rewrite(Change):
    """Made to the candidate, which still computes the same. At most one for each area."""


class Mutant(Change):
    """A fault of the candidate. One that can be small or large reads `self.f.size`."""


@functools.cache
def catalogue(half):
    """A half's changes, by name."""
    modules = [importlib.import_module(f"{n}_{half}") for n in ("parts", "rewrites", "mutants")]
    return {
        name: value
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Change) and value.area
    }


def changes_of(half, kind):
    return {name: each for name, each in catalogue(half).items() if issubclass(each, kind)}
