"""Streams and events. On the CPU all work is done by the time that its call returns."""

import time
from typing import Any

import torch


class Event(torch.Event):
    _recorded = 0.0

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(cls, "cpu")

    def record(self, stream: Any = None) -> None:
        self._recorded = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        return 1000 * (end_event._recorded - self._recorded)

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        pass


class Stream(torch.Stream):
    cuda_stream = priority = 0

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(cls, "cpu")

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *error: Any) -> None:
        pass

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event()).record()
        return event

    def query(self) -> bool:
        return True

    def wait_event(self, event: Any) -> None:
        pass

    def wait_stream(self, stream: Any) -> None:
        pass

    def synchronize(self) -> None:
        pass

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1
