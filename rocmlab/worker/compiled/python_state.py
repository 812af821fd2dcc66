"""The Python objects that a function can reach, copied so that its changes to them can be undone."""

from __future__ import annotations

import functools
import sys
import sysconfig
import threading
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import Enum
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from rocmlab.ops.core.budget import Unjudged
from rocmlab.ops.core.lazy import torch

MOST_OBJECTS = 200_000
PLAIN_VALUES = (type(None), bool, int, float, complex, str, bytes)
_PLAIN_TYPES = frozenset(PLAIN_VALUES)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_STANDARD_HOLDERS = ("SimpleNamespace", "Namespace", "_local", "UserDict", "UserList", "ChainMap")
# The threads of these modules leave the program's objects alone.
_SERVICE_THREADS = ("torch.", "tqdm.", "ipykernel.", "IPython.", "rocmlab.", "concurrent.futures.process")
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")  # a torch module shows their entries as attributes

Items = list[tuple[Any, Any]]  # a key or a position, and the value there


def _file_of(module: str) -> str:
    return str(getattr(sys.modules.get(module), "__file__", None) or "")


@functools.cache
def _is_standard(module: str) -> bool:
    """Return whether a module comes with Python."""
    path = _file_of(module)
    return module in sys.builtin_module_names or (
        path.startswith(_STANDARD_LIBRARY) and "-packages" not in path
    )


def is_programs(module: Any) -> bool:
    """Return whether the module of this name is the program's own, and no library."""
    name = str(module)
    is_ours = name.partition(".")[0] in ("torch", "rocmlab")
    return not (is_ours or _is_standard(name) or "-packages" in _file_of(name))


def _is_only_thread() -> bool:
    """Return whether no other thread may be changing the program's objects now."""
    this = threading.current_thread()
    # The program waits for autograd's own thread, of which `threading` knows only a dummy.
    waiting = threading.main_thread() if isinstance(this, threading._DummyThread) else this
    others = (thread for thread in threading.enumerate() if thread not in (this, waiting))
    works = (
        getattr(thread, "_target", None) or type(thread)
        for thread in others
        if not isinstance(thread, threading._DummyThread)
    )
    return all(str(getattr(work, "__module__", "")).startswith(_SERVICE_THREADS) for work in works)


def _names_in(code: CodeType) -> set[str]:
    """Return the global names and the attributes that some code uses, with the functions inside it."""
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


class _Holder:
    """Something that holds values and can change. This one is a list, a deque or a set."""

    def __init__(self, holder: Any, path: str) -> None:
        self.holder, self.path = holder, path

    def _base(self) -> Any:
        """Return the built-in class whose methods go round a subclass's own."""
        return next(
            kind for kind in (list, deque, set, OrderedDict, dict) if issubclass(type(self.holder), kind)
        )

    def read(self) -> Items:
        return list(enumerate(self._base().__iter__(self.holder)))

    def write(self, items: Items) -> None:
        base = self._base()
        base.clear(self.holder)
        (set.update if base is set else base.extend)(self.holder, [value for _, value in items])

    def name_of(self, key: Any) -> str:
        return f"{self.path}[{key if type(key) in _PLAIN_TYPES else type(key).__name__!r}]"


class _Entries(_Holder):
    """A dictionary."""

    def read(self) -> Items:
        return list(self._base().items(self.holder))

    def write(self, items: Items) -> None:
        base = self._base()
        base.clear(self.holder)
        for key, value in items:
            base.__setitem__(self.holder, key, value)

    def name_of(self, key: Any) -> str:
        owner, _, table = self.path.rpartition(".")
        return f"{owner}.{key}".lstrip(".") if table in _MODULE_TABLES else super().name_of(key)


class _Attributes(_Holder):
    """The attributes in an object's dictionary or, given `names`, only those among some global variables."""

    def __init__(self, holder: Any, path: str, names: set[str] | None = None) -> None:
        super().__init__(holder, path)
        self.names = names

    def _table(self) -> Any:
        # It is asked for each time, since a `threading.local` has one for each thread.
        return vars(self.holder) if self.names is None else self.holder

    def read(self) -> Items:
        return [item for item in list(self._table().items()) if self.names is None or item[0] in self.names]

    def write(self, items: Items) -> None:
        table, wanted = self._table(), dict(items)
        for name in [name for name, _ in self.read() if name not in wanted]:
            del table[name]
        table.update(wanted)

    def name_of(self, key: Any) -> str:
        return f"{self.path}.{key}".lstrip(".")


class _ClassAttributes(_Attributes):
    """The attributes of a class."""

    def write(self, items: Items) -> None:
        now, wanted = dict(self.read()), dict(items)
        for name in now.keys() - wanted.keys():
            type.__delattr__(self.holder, name)
        for name, value in items:
            if name not in now or now[name] is not value:
                type.__setattr__(self.holder, name, value)


class _Slots(_Attributes):
    """The attributes that an object keeps in slots, or the variable in a closure's cell."""

    def read(self) -> Items:
        items = []
        for name in sorted(self.names or ()):
            with suppress(AttributeError, ValueError):  # it is empty
                items.append((name, object.__getattribute__(self.holder, name)))
        return items

    def write(self, items: Items) -> None:
        for name in dict(self.read()).keys() - dict(items).keys():
            object.__delattr__(self.holder, name)
        for name, value in items:
            object.__setattr__(self.holder, name, value)

    def name_of(self, key: Any) -> str:
        return self.path if type(self.holder) is CellType else super().name_of(key)


def _are_same(these: Items, those: Items) -> bool:
    """Return whether a place holds the very same objects at two times."""
    return len(these) == len(those) and all(
        a[1] is b[1] and (a[0] is b[0] or (type(a[0]) in _PLAIN_TYPES and a[0] == b[0]))
        for a, b in zip(these, those)
    )


def _holds_values(kind: type) -> bool:
    """Return whether the attributes of such an object matter. Those of a lock or a logger do not."""
    return kind.__name__ in _STANDARD_HOLDERS or not _is_standard(str(kind.__module__))


def _places_of_object(value: Any, path: str) -> Iterator[_Holder]:
    """Yield the places of a container, or of an instance of any class."""
    kind = type(value)
    if issubclass(kind, dict):
        yield _Entries(value, path)
    elif issubclass(kind, (list, deque, set)):
        yield _Holder(value, path)
    if _holds_values(kind):
        if kind.__dictoffset__ or kind.__name__ == "_local":
            yield _Attributes(value, path)
        if slots := {name for base in kind.__mro__ for name in vars(base).get("__slots__", ())}:
            yield _Slots(value, path, slots - {"__dict__", "__weakref__"})


class PythonState:
    """What every list, dictionary, object, closure and global variable within reach of some roots held.

    A library's global variables and classes are left out, unless they are among the roots.
    """

    def __init__(self, roots: Iterable[tuple[str, Any]]) -> None:
        """Copy what the named roots can reach. Raise Unjudged if that could not be put back."""
        self.tensors: dict[int, tuple[str, Any]] = {}  # by id, each with the shortest path to it
        self._places: list[tuple[_Holder, Items]] = []
        self._seen: dict[int, Any] = {}
        self._changed_by_call: set[int] = set()
        self._waiting = deque(roots)
        for path, root in list(self._waiting):
            self._visit(path, root, is_root=True)
        while self._waiting:
            self._visit(*self._waiting.popleft())
            if len(self._seen) > MOST_OBJECTS:
                raise Unjudged("the function can reach too many objects to put them all back")

    def _add(self, place: _Holder, is_searched: bool = True) -> None:
        items = place.read()
        self._places.append((place, items))
        if is_searched:
            self._waiting += [(place.name_of(k), v) for k, v in items if type(v) not in _PLAIN_TYPES]

    def _visit(self, path: str, value: Any, is_root: bool = False) -> None:
        kind = type(value)
        if kind in _PLAIN_TYPES or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if issubclass(kind, torch.Tensor):
            self.tensors[id(value)] = path, value
            self._add(_Attributes(value, path))
        elif kind is FunctionType:
            self._visit_function(path, value)
        elif kind is CellType:
            self._add(_Slots(value, path, {"cell_contents"}))
        elif kind is MethodType:
            self._waiting += [("self", value.__self__), (path, value.__func__)]
        elif kind in (staticmethod, classmethod):
            self._waiting.append((path, value.__func__))
        elif kind is functools.partial:
            self._waiting += [(path, value.func), (path, value.args), *value.keywords.items()]
        elif issubclass(kind, (tuple, frozenset)):
            self._waiting += [(f"{path}[{at}]", item) for at, item in enumerate(value)]
        elif issubclass(kind, ModuleType):
            if (is_own := is_programs(value.__name__)) or is_root:
                self._add(_Attributes(value, value.__name__), is_searched=is_own)
        elif issubclass(kind, type):
            if (is_own := is_programs(value.__module__)) or is_root:
                self._add(_ClassAttributes(value, value.__name__), is_searched=is_own)
                self._waiting += [(path, base) for base in value.__bases__]
        elif (hasattr(kind, "__next__") and not hasattr(kind, "close")) or kind.__name__ == "generator":
            raise Unjudged("the function can reach an iterator, which cannot be wound back")
        else:
            for place in _places_of_object(value, path):
                self._add(place)
            self._waiting.append((path, kind))

    def _visit_function(self, path: str, function: Any) -> None:
        code = function.__code__
        self._waiting += zip(code.co_freevars, function.__closure__ or ())
        if is_programs(function.__globals__.get("__name__")):
            self._waiting += [(path, function.__defaults__), (path, function.__kwdefaults__)]
            self._add(_Attributes(function, function.__name__))
            self._add(_Attributes(function.__globals__, "", _names_in(code)))

    def changes(self) -> dict[str, Any]:
        """Return the values that are not as they were, and the lengths of lists that are not, by name."""
        changed = {}
        for place, before in self._places:
            if not _are_same(now := place.read(), before):
                self._changed_by_call.add(id(place))
                if not isinstance(place.holder, set):
                    old = {place.name_of(key): value for key, value in before}
                    new = ((place.name_of(key), value) for key, value in now)
                    changed.update({name: v for name, v in new if name not in old or old[name] is not v})
                if type(place) is _Holder and len(now) != len(before):
                    changed[f"len({place.path})"] = len(now)
        return changed

    def earlier_values(self) -> dict[str, Any]:
        """Return what `changes` could name, as it was when it was copied.

        There is nothing if another thread may have made those changes.
        """
        values: dict[str, Any] = {}
        for place, before in self._places if _is_only_thread() else ():
            if id(place) in self._changed_by_call:
                values.update({place.name_of(key): value for key, value in before})
                if type(place) is _Holder:
                    values[f"len({place.path})"] = len(before)
        return values

    @contextmanager
    def wound_back(self) -> Iterator[None]:
        """Put everything as it was for the block, and afterwards as it is now.

        With other threads about, a place that no call of the function has changed is left to them.
        """
        present = [place.read() for place, _ in self._places]
        moved = [not _are_same(now, before) for now, (_, before) in zip(present, self._places)]
        own, is_alone = set(self._changed_by_call), _is_only_thread()
        try:
            for has_moved, (place, before) in zip(moved, self._places):
                if has_moved:
                    place.write(before)
            yield
        finally:
            for has_moved, now, (place, _) in zip(moved, present, self._places):
                is_ours = has_moved or id(place) in own or is_alone
                if is_ours and not _are_same(place.read(), now):
                    place.write(now)

    def leaves(self, name: str, value: Any, depth: int = 8) -> dict[str, Any]:
        """Return the tensors and plain values inside a result, by name. Older objects are not opened."""
        kind = type(value)
        if kind.__module__ == "numpy" and hasattr(value, "__array__"):
            return {name: torch.tensor(value)}
        if issubclass(kind, (torch.Tensor, *PLAIN_VALUES, Enum, torch.dtype, torch.device)):
            return {name: value}
        if not depth or issubclass(kind, (set, type, ModuleType, torch.nn.Module)):
            return {}
        if issubclass(kind, tuple):
            inner: Mapping[str, Any] = {f"{name}[{at}]": item for at, item in enumerate(value)}
        elif id(value) in self._seen:
            return {}
        else:
            places = list(_places_of_object(value, name))[: 1 if issubclass(kind, (dict, list)) else None]
            inner = {place.name_of(key): item for place in places for key, item in place.read()}
        found = {f"len({name})": len(inner)} if issubclass(kind, (tuple, list)) else {}
        for path, item in inner.items():
            found.update(self.leaves(path, item, depth - 1))
        return found
