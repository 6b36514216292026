"""junit.xml: a test suite per backend, and a test per job."""

import math
from collections import defaultdict
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from parity.core.describing import describe
from parity.core.results import Result, Results
from parity.core.wording import one_line, printable, reason, shorten
from parity.report.overview import PARTIAL

_ELEMENTS = {
    "fail": "failure",
    "error": "error",
    "crash": "error",
    "timeout": "error",
    "inconclusive": "skipped",
    "skip": "skipped",
    "known-failure": "skipped",
}


def render_junit(run: Results) -> str:
    suites = defaultdict(list)
    for result in run.results:
        suites[result.backend].append(_test(result))
    # A viewer reads only the tests, and would show an unfinished or unsound run as green.
    for problem in [*run.problems, *([PARTIAL] if run.partial else [])]:
        test = Element("testcase", classname="run", name=one_line(problem, 200), time="0")
        SubElement(test, "error", type="run", message=one_line(problem))
        suites["run"].append(test)

    root = Element("testsuites", name="parity")
    for name, tests in suites.items():
        suite = SubElement(root, "testsuite", name=one_line(name))
        suite.extend(tests)
        _total(suite)
        suite.set("skipped", str(len(suite.findall(".//skipped"))))
    _total(root)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _test(result: Result) -> Element:
    seconds = result.seconds if math.isfinite(result.seconds) else 0.0
    test = Element(
        "testcase", classname=one_line(result.op), name=one_line(result.id), time=f"{seconds:.3f}"
    )
    if tag := _ELEMENTS.get(result.status):
        message = one_line(f"{result.status}: {reason(result)}", 1000)
        outcome = SubElement(test, tag, message=message)
        if tag != "skipped":
            outcome.set("type", result.status)
            outcome.text = shorten(printable(describe(result)), 50_000)
    return test


def _total(parent: Element) -> None:
    tests = parent.findall(".//testcase")
    parent.set("tests", str(len(tests)))
    parent.set("failures", str(len(parent.findall(".//failure"))))
    parent.set("errors", str(len(parent.findall(".//error"))))
    parent.set("time", f"{sum(float(test.attrib['time']) for test in tests):.3f}")
