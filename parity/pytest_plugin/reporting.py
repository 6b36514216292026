"""Gathers the jobs' results in pytest's controlling process, and writes the reports."""

import signal
import threading
from typing import Any

import pytest

from parity.core.errors import UsageError
from parity.core.results import Result, Results
from parity.report import merge, write_reports
from parity.session.journal import Journal
from parity.session.outcome import environment


class Reporter:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._out = config.invocation_params.dir / config.option.parity_out
        self._journal = Journal(self._out)
        self._finished: dict[str, str] = {}
        self._running: dict[str, str] = {}
        self._stale: list[str] = []
        self._left_out: set[str] = set()
        self._worker_died = False
        self._results: Results | None = None
        self._trouble = ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        carried = vars(report)
        if "parity_if_lost" in carried:
            self._running[report.nodeid] = carried.pop("parity_if_lost")
            self._stale = carried.pop("parity_stale")
            self._left_out.update(carried.pop("parity_left_out"))
            self._report_on_sigterm()
        if "parity_result" in carried:
            self._finished[report.nodeid] = carried.pop("parity_result")
            self._journal.add(self._finished[report.nodeid])

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str) -> None:
        if crashitem in self._running:
            self._finished.setdefault(crashitem, self._running[crashitem])
            self._worker_died = True

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if not self._finished:
            return
        option = self._config.option
        named = self._config.args_source == pytest.Config.ArgsSource.ARGS
        filtered = option.keyword or option.markexpr or (named and not option.parity_known_failures)
        cut_short = session.shouldfail or session.shouldstop or self._worker_died
        results = Results(
            partial=bool(cut_short or exitstatus == pytest.ExitCode.INTERRUPTED),
            environment=environment(),
            problems=[] if filtered else self._stale,
            left_out=sorted(self._left_out),
            results=[Result.model_validate_json(v) for _, v in sorted(self._finished.items())],
        )
        self._results = merge([results])
        try:
            write_reports(self._results, self._out)
            self._journal.close()
        except UsageError as error:
            self._trouble = str(error)
        if (results.problems or self._trouble) and exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._results:
            terminalreporter.section("parity")
            for problem in self._results.problems:
                terminalreporter.line(problem, red=True)
            terminalreporter.line(self._trouble or f"Report: {self._out / 'index.html'}")

    def _report_on_sigterm(self) -> None:
        """pytest ends at once on SIGTERM, but winds up on Ctrl-C."""
        in_main = threading.current_thread() is threading.main_thread()
        if in_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            self._config.add_cleanup(self._restore_sigterm)

    @staticmethod
    def _restore_sigterm() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
