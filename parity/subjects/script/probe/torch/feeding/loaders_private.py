"""Follows each `DataLoader` from its sampler to the batch that it delivers."""

import contextlib
import itertools
import pickle
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, dataloader
from torch.utils.data._utils import fetch

from parity.subjects.script.probe.torch.feeding.draws import Draws
from parity.subjects.script.probe.torch.feeding.fetching import Fetch, Report, Request, as_numbers
from parity.subjects.script.probe.torch.feeding.ledger import Ledger
from parity.subjects.script.sources import Epoch, FedEpoch

_DATA, _REPORT = "parity: data", "parity: report"
"""The keys of what a fetcher returns. Pinning keeps a dict, and leaves bytes alone."""
_MOST_INDICES, _MOST_SECONDS = 4_000_000, 10.0
"""For reading a sampler to the end of its epoch."""
_LEAVES_THE_PROCESS = ("socket.connect", "subprocess.Popen", "os.system", "os.exec")


@dataclass(eq=False)
class _Running:
    epoch: Epoch
    iterator: "weakref.ref[Any]"
    subsets: list[Any]
    """The indices of each `Subset` around the data set, from the outermost."""
    sampler: Any
    indices: Iterator[Any]
    fed: FedEpoch | None
    asked: int = 0

    def numbers(self, indices: Any) -> list[int]:
        found = as_numbers(indices) or []
        for subset in self.subsets:
            found = [int(subset[at]) for at in found]
        return found


class Loaders:
    def __init__(self, ledger: Ledger, draws: Draws) -> None:
        self._ledger, self._draws = ledger, draws
        self._running: list[_Running] = []
        self._delivered: dict[_Running, None] = {}
        """Those that have delivered since the last pass."""
        self._step = 1
        self._with_an_epoch: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def install(self) -> None:
        base = dataloader._BaseDataLoaderIter
        _around(base, "_next_index", self._next_index)
        _around(base, "__next__", self._next)
        _around(fetch._MapDatasetFetcher, "fetch", self._fetch)
        _around(fetch._IterableDatasetFetcher, "fetch", self._fetch)
        _around(DataLoader, "__len__", self._length)
        _around(DistributedSampler, "set_epoch", self._set_epoch)

    def trained_on(self) -> None:
        """A pass begins. A look at one batch, or an evaluation, has left no iterator behind."""
        alive = [each for each in self._delivered if each.iterator() is not None]
        newest = {each.epoch.data_set: each for each in self._delivered}
        for name in {each.epoch.data_set for each in alive}:
            del newest[name]
        for each in [*alive, *newest.values()]:
            each.epoch.trained = True
        for each in (each for each in self._delivered if not each.epoch.trained):
            for batch in each.epoch.batches:
                self._ledger.forget(batch.pickles)
        self._delivered = {}

    def start_over(self) -> None:
        """The passes so far were no training. The newest batches may be for the first that is."""
        newest = {each.epoch.data_set: each for each in self._delivered}
        self._delivered, self._step = dict.fromkeys(newest.values()), 1
        for each in self._running:
            each.epoch.trained = False
            for batch in each.epoch.batches:
                batch.step = 1

    def end(self, began_dry: bool) -> None:
        """The run is over, so nothing misses what the samplers are now asked for."""
        self._catch_up()
        orders, epochs = self._ledger.orders, self._ledger.sources.epochs
        for at, epoch in enumerate(epochs if began_dry else ()):
            is_left = not epoch.ended and all(each.step == 1 for each in epoch.batches)
            if is_left and any(
                e.trained and e.data_set == epoch.data_set for e in epochs[at + 1 :]
            ):
                epoch.trained = False  # the dry run took its batch from a loader of its own
        for each in self._running:
            if each.epoch.trained and each.epoch.size and not (orders.given or orders.float64):
                with contextlib.suppress(Exception), self._draws.in_a_loader():
                    self._read_to_the_end(each)

    def _read_to_the_end(self, running: _Running) -> None:
        epoch, deadline = running.epoch, time.monotonic() + _MOST_SECONDS
        total = 0
        for indices in running.indices:
            epoch.order.append(running.numbers(indices))
            total += len(epoch.order[-1]) or 1
            if total > _MOST_INDICES or time.monotonic() > deadline:
                break
        else:
            epoch.is_whole = True
        first = epoch.order[:8]
        again = itertools.islice(running.sampler, len(first))
        epoch.reorders = first != [running.numbers(each) for each in again]

    def _catch_up(self) -> None:
        """No pass of a compiled step is seen."""
        if self._step != self._ledger.step:
            self._step = self._ledger.step
            self.trained_on()

    def _of(self, iterator: Any) -> _Running | None:
        """Persistent workers have one iterator for all epochs."""
        found = (each for each in reversed(self._running) if each.iterator() is iterator)
        return next((each for each in found if each.indices is iterator._sampler_iter), None)

    def _begin(self, iterator: Any) -> _Running:
        self._catch_up()
        data, sampler = iterator._dataset, iterator._index_sampler
        size = _size(data)
        epoch = Epoch(_name(data), size, None if size is None else _size(sampler))
        subsets = []
        while type(data) is Subset:
            subsets.append(data.indices)
            data = data.dataset
        epoch.whole_size = _size(data)
        for each in _samplers_in(sampler):
            if isinstance(each, DistributedSampler) and each.shuffle:
                epoch.epoch_is_set = id(each) in self._with_an_epoch or each.epoch != 0
        feed, epochs = self._ledger.feed, self._ledger.sources.epochs
        loader = feed.loaders.get(epoch.data_set) if feed else None
        number = sum(each.data_set == epoch.data_set for each in epochs)
        fed = loader.epochs[number] if loader and number < len(loader.epochs) else None
        epochs.append(epoch)
        running = _Running(
            epoch, weakref.ref(iterator), subsets, sampler, iterator._sampler_iter, fed
        )
        self._running.append(running)
        return running

    def _next_index(self, plain: Callable[..., Any], iterator: Any) -> Any:
        running, orders = self._of(iterator), self._ledger.orders
        if running is None and not torch.is_grad_enabled():  # an evaluation
            return plain(iterator)
        running = running or self._begin(iterator)
        number, running.asked = running.asked, running.asked + 1
        if orders.epoch_length and number >= orders.epoch_length:
            raise StopIteration
        if running.fed and number < len(running.fed.batches):
            return self._fed_request(running.fed, number)
        if running.fed and running.fed.ends:
            raise StopIteration
        with self._draws.in_a_loader():
            indices = plain(iterator)
        if running.epoch.size:
            running.epoch.order.append(running.numbers(indices))
        # A pickle can run code, so none goes into a recording that is to be passed on.
        return Request(indices, keeps_pickles=bool(orders.supervisor) and not orders.reference)

    def _fed_request(self, fed: FedEpoch, number: int) -> Request:
        feed = self._ledger.feed
        assert feed
        request = Request(None, level=feed.level)
        for part in fed.batches[number]:
            batch = self._ledger.sources_of(part.rank).epochs[part.epoch].batches[part.number]
            wanted = feed.level != "indices"
            pickles = self._ledger.kept_by(part.rank, batch.pickles) if wanted else b""
            request.fed.append((part, batch, pickles))
        return request

    def _fetch(self, plain: Callable[..., Any], fetcher: Any, request: Any) -> Any:
        if not isinstance(request, Request):
            return plain(fetcher, request)
        collate, fetcher.collate_fn = fetcher.collate_fn, lambda samples: samples
        try:
            read = partial(plain, fetcher)
            data, report = Fetch(read, collate, self._draws, fetcher.auto_collation).run(request)
        finally:
            fetcher.collate_fn = collate
        return {_DATA: data, _REPORT: pickle.dumps(report)}

    def _next(self, plain: Callable[..., Any], iterator: Any) -> Any:
        try:
            parcel = plain(iterator)
        except StopIteration:
            if running := self._of(iterator):
                running.epoch.ended = True
                self._guard_a_cut_epoch()
            raise
        if not (type(parcel) is dict and _REPORT in parcel):
            return parcel
        if running := self._of(iterator):
            self._catch_up()
            self._delivered[running] = None
            self._note(running.epoch, pickle.loads(parcel[_REPORT]))
        return parcel[_DATA]

    def _note(self, epoch: Epoch, report: Report) -> None:
        ledger = self._ledger
        report.batch.step = ledger.step
        report.batch.pickles = ledger.keep(report.pickles) if report.pickles else 0
        epoch.batches.append(report.batch)
        for stage, rank in report.apart:
            ledger.sources.apart[stage] = sorted({*ledger.sources.apart.get(stage, ()), rank})
        if report.misfit:
            ledger.misfit(report.misfit)

    def _guard_a_cut_epoch(self) -> None:
        """The script may now go on to its end, where it would upload a model that is untrained."""

        def refuse(event: str, _: Any) -> None:
            if event in _LEAVES_THE_PROCESS and not _is_in_a_loader():
                raise PermissionError(f"parity has cut this epoch short, and allows no {event}")

        if self._ledger.orders.epoch_length:
            sys.addaudithook(refuse)

    def _length(self, plain: Callable[..., int], loader: Any) -> int:
        own, feed = plain(loader), self._ledger.feed
        fed = feed.loaders.get(_name(loader.dataset)) if feed else None
        return fed.length if fed and fed.length and own == fed.own_length else own

    def _set_epoch(self, plain: Callable[..., Any], sampler: Any, *args: Any, **kw: Any) -> Any:
        self._with_an_epoch[id(sampler)] = sampler
        return plain(sampler, *args, **kw)


def _around(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    plain = getattr(owner, name)
    setattr(owner, name, lambda this, *args, **kwargs: wrapper(plain, this, *args, **kwargs))


def _is_in_a_loader() -> bool:
    """Its workers hand their tensors over through a socket."""
    frame: Any = sys._getframe()
    while frame and not str(frame.f_globals.get("__name__")).startswith("torch.utils.data"):
        frame = frame.f_back
    return frame is not None


def _size(data: Any) -> int | None:
    if isinstance(data, IterableDataset):
        return None
    try:
        return len(data)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def _name(data: Any) -> str:
    return f"{type(data).__name__}:{_size(data)}"


def _samplers_in(sampler: Any) -> Iterator[Any]:
    for _ in range(8):
        yield sampler
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
