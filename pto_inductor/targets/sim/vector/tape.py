"""Records the NumPy calls that depend on data, so that they can be repeated without the rest.

Most of a vector function's cost is in working out addresses, masks and loop plans, which are the same on
each call. A recording runs the usual code with `Traced` stand-ins for what changes. Whatever is computed
without them becomes a constant. If the code ever needs a stand-in's contents, to branch on them or to make
an address, it gets `Untraceable`, so a tape can never hold a stale decision.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import getitem, itemgetter
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

LONGEST_TAPE = 20_000
# The shape of what these return does not depend on the values that they are given.
_FUNCTIONS = (np.where, np.packbits, np.unpackbits, np.argsort)
_METHODS = ("any", "astype", "cumsum", "max", "repeat", "reshape", "take")


class Untraceable(Exception):
    """What happens next depends on data."""


class Traced(NDArrayOperatorsMixin):
    """An array or a NumPy scalar that will have other contents when the tape is played."""

    def __init__(self, recording: Recording, array: Any) -> None:
        self.recording = recording
        self.array = array
        self.shape, self.ndim, self.dtype = array.shape, array.ndim, array.dtype
        self._views = {array.dtype: self}

    def view(self, dtype: Any) -> Traced:
        """Registers change between bytes and lanes at every op. Only the net change is recorded."""
        dtype = np.dtype(dtype)
        if dtype not in self._views:
            view = apply(np.ndarray.view, next(iter(self._views.values())), dtype)
            self._views[dtype], view._views = view, self._views
        return self._views[dtype]

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Any) -> Traced:
        if isinstance(index, Traced):
            raise Untraceable
        return apply(getitem, self, index)

    def __getattr__(self, name: str) -> Callable[..., Traced]:
        if name.startswith("__"):
            raise AttributeError(name)
        if name not in _METHODS:
            raise Untraceable
        method = getattr(type(self.array), name)
        return lambda *args, **options: apply(_with_options(method, options), self, *args)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Traced:
        if "out" in options or method == "at" or ufunc.nout > 1:
            raise Untraceable
        return apply(_with_options(ufunc if method == "__call__" else getattr(ufunc, method), options), *args)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Traced:
        if function not in _FUNCTIONS:
            raise Untraceable
        return apply(_with_options(function, options), *args)

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise Untraceable

    __array__ = __bool__ = __int__ = __float__ = __index__ = __setitem__ = _refuse


def _with_options(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    return partial(function, **options) if options else function


def apply(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, as one step of a tape if an argument is traced.

    The function may branch on its arguments' contents, but its result's shape and layout must not depend on
    them. It returns None if it changes an argument.
    """
    for arg in args:
        if type(arg) is Traced:
            return arg.recording.add(function, args)
    return function(*args)


def contiguous(array: Any) -> Any:
    if type(array) is not Traced:
        return np.ascontiguousarray(array)
    return array if array.array.flags.c_contiguous else apply(np.ascontiguousarray, array)


class _Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    result: Traced | None


class Recording:
    def __init__(self, inputs: Sequence[Any]) -> None:
        self.inputs = [Traced(self, each) for each in inputs]
        self._calls: list[_Call] = []

    def add(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Traced | None:
        if len(self._calls) >= LONGEST_TAPE:
            raise Untraceable
        array = function(*(arg.array if type(arg) is Traced else arg for arg in args))
        self._calls.append(_Call(function, args, None if array is None else Traced(self, array)))
        return self._calls[-1].result

    def finish(self) -> Tape:
        """Walks backwards, dropping the calls that no store needs and giving each value a place.

        A place is reused once its value is dead, so that the few arrays that are alive stay in the cache.
        """
        places = {id(each): number for number, each in enumerate(self.inputs)}
        values: list[Any] = [None] * (len(places) + 1)  # the last takes the None of each store
        discard, free, steps = len(places), list[int](), list[Any]()

        def place_of(arg: Any) -> int:
            if id(arg) not in places:
                if type(arg) is Traced and free:
                    places[id(arg)] = free.pop()
                else:
                    places[id(arg)] = len(values)
                    values.append(None if type(arg) is Traced else arg)
            return places[id(arg)]

        for function, args, result in reversed(self._calls):
            if result is None:
                target = discard
            elif id(result) in places:
                free.append(target := places.pop(id(result)))
            else:
                continue
            first, *others = map(place_of, args)
            fetch = itemgetter(first, *others) if others else itemgetter(slice(first, first + 1))
            steps.append((function, fetch, target))
        return Tape(values[len(self.inputs) :], steps[::-1])


class Tape(NamedTuple):
    constants: list[Any]
    steps: list[tuple[Callable[..., Any], Callable[[list[Any]], Any], int]]

    def play(self, inputs: list[Any]) -> None:
        values = inputs + self.constants
        for function, fetch, target in self.steps:
            values[target] = function(*fetch(values))
