"""Reads a report's page in the browser."""


def each(locator, script):
    return locator.evaluate_all(f"all => all.map(e => {script})")


def uncovered(locator):
    """Whether it is in the window, with nothing lying over its corners."""
    return locator.evaluate("""e => {
        const {left, right, top, bottom} = e.getBoundingClientRect();
        return [[left + 3, top + 3], [right - 3, bottom - 3]].every(
            (at) => e.contains(document.elementFromPoint(...at)));
    }""")


def rows(page):
    return page.locator("#matrix tbody .name")
