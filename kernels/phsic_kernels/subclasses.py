"""What kernels and encoders share: a user's subclass is compared, saved and found again by name.

A file holds the class's name and the object's attributes as data. Loading imports nothing and
calls no constructor: it looks the name up among the classes that the program has defined.
"""

import itertools
import re
import reprlib
import sys
import weakref
from abc import ABC
from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

USERS_KIND = "class"

_SCALARS = (type(None), bool, int, float, str)
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_defined: weakref.WeakValueDictionary[int, type["Pluggable"]] = weakref.WeakValueDictionary()
_order = itertools.count()


class Given(NamedTuple):
    """What `load` was handed for one kernel or encoder, beside its saved state."""

    encoder: Any = None
    similarity: Any = None
    cache: Any = None
    part: Any = None  # the function from a role and a nested state to that kernel or encoder


class Pluggable(ABC):
    """The base of `Kernel` and `Encoder`.

    A class of ours has a `_kind`, its name in files, and saves itself. Any other is a user's,
    and gets the methods below in place of those that it would inherit from ours.
    """

    _role: ClassVar[str]  # "kernel" or "encoder"
    _kind: ClassVar[str]
    _method_to_write: ClassVar[str]
    _shortcuts: ClassVar[tuple[str, ...]]  # what ours replace, knowing what that method computes
    _resources: ClassVar[tuple[str, ...]] = ()  # attributes that only our own state can rebuild

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _defined[next(_order)] = cls
        if is_ours(cls) or cls.__module__.startswith("phsic_torch."):
            return
        sources: dict[str, type] = dict.fromkeys(("__repr__", "to_state", "same_as"), Pluggable)
        if _overrides(cls):
            sources |= dict.fromkeys(cls._shortcuts, owner(cls, "_role"))
        for name, source in sources.items():
            if is_ours(owner(cls, name)):
                setattr(cls, name, vars(source)[name])

    def __repr__(self) -> str:
        base = base_of(self)
        shown = [
            f"{name}={repr(value) if isinstance(value, Pluggable) else reprlib.repr(value)}"
            for name, value in sorted(_public(self).items())
            if value is not None
        ]
        return f"{type(self).__name__}({', '.join([repr(base), *shown] if base else shown)})"

    def __getstate__(self) -> Any:
        """A copy, since another thread may add an attribute while this one is being pickled."""
        state = super().__getstate__()
        return state.copy() if isinstance(state, dict) else state

    def to_state(self) -> dict[str, Any]:
        """JSON values and tensors: the kind, the settings, and what tells if it has changed."""
        cls, probe, base = type(self), self._behaviour(), base_of(self)
        saved = {
            name: _saved(value, f"{cls.__name__}.{name}", (id(self),))
            for name, value in attributes_of(self).items()
        }
        return {
            "kind": USERS_KIND,
            "module": cls.__module__,
            "name": cls.__qualname__,
            "extends": _our_class(cls)._kind,
            "overrides": _overrides(cls),
            "attributes": saved,
            "base": base.to_state() if base else None,
            "probe": probe,
        }

    @classmethod
    def _from_state(cls, state: dict[str, Any], given: Given) -> Self:
        name = state["name"]
        if (state["extends"], state["overrides"]) != (_our_class(cls)._kind, _overrides(cls)):
            raise ValueError(changed(name))
        restored = _on_base(cls, given.part(cls._role, state["base"]))
        for attribute, value in state["attributes"].items():
            object.__setattr__(restored, attribute, _restored(value, given.part))
        if state["probe"] is not None and not _alike(restored._probed(), state["probe"]):
            raise ValueError(changed(name))
        return restored  # type: ignore[no-any-return]

    def same_as(self, other: Any) -> bool:
        """Whether models fitted with this and with `other` can be merged.

        Args:
            other: Another kernel or encoder.
        """
        if self is other:
            return True
        # By name, since a notebook redefines a class and a worker gets a copy of it.
        if is_ours(type(other)) or type(self).__name__ != type(other).__name__:
            return False
        if not _equal([base_of(self), _public(self)], [base_of(other), _public(other)]):
            return False
        return _alike(self._behaviour(), other._behaviour())

    def _probed(self) -> Tensor | None:
        """Its output for some fixed inputs, if that is how a change in it is noticed."""
        return None

    def _behaviour(self) -> Tensor | None:
        try:
            return self._probed() if _overrides(type(self)) else None
        except Exception:  # it knows only its own inputs, so it cannot be checked
            return None


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith("phsic_kernels.") and "_kind" in vars(cls)


def owner(cls: type, name: str) -> type:
    """The class from which `cls` has the attribute `name`."""
    return next(base for base in cls.__mro__ if name in vars(base))


def changed(name: str) -> str:
    return (
        f"the class {name} does not behave like the one with which it was fitted: "
        "restore its definition, or refit"
    )


def defined_classes(role: str) -> list[Any]:
    """Every kernel class or every encoder class, oldest first."""
    return [cls for cls in list(_defined.values()) if cls._role == role]


def restore_users(role: str, state: dict[str, Any], given: Given) -> Any:
    """An object of the class that `state` names, which may have moved to another module."""
    module, name = state["module"], state["name"]
    namesakes = [
        cls
        for cls in defined_classes(role)
        if cls.__name__ == name.rpartition(".")[2] and not is_ours(cls)
    ]
    found = [c for c in namesakes if (c.__module__, c.__qualname__) == (module, name)] or namesakes
    if not found:
        raise ValueError(
            f"it was fitted with your own {role} class {name} (from {module}), which a file "
            "cannot hold: define or import that class in Python before calling load"
        )
    if len(places := sorted({f"{cls.__module__}.{cls.__qualname__}" for cls in found})) > 1:
        raise ValueError(
            f"it was fitted with the class {module}.{name}, which could be any of "
            f"{', '.join(places)}: import only the one that was meant"
        )
    # A redefined class lingers, so take the one that its name now stands for, or the newest.
    cls = found[-1]
    named = reduce(
        lambda at, step: getattr(at, "__dict__", {}).get(step),
        cls.__qualname__.split("."),
        sys.modules.get(cls.__module__),
    )
    cls = next((candidate for candidate in found if candidate is named), cls)
    return vars(Pluggable)["_from_state"].__func__(cls, state, given)


def attributes_of(part: Pluggable) -> dict[str, Any]:
    """What the object holds, but for our resources and whatever it can work out again."""
    state: Any = object.__getstate__(part)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    resources = part._resources if _has_resources(part) else ()
    return {
        name: value
        for name, value in ((in_dict or {}) | (in_slots or {})).items()
        if name not in resources
        and not isinstance(getattr(type(part), name, None), cached_property)
    }


def base_of(part: Pluggable) -> Any:
    """A user's object as one of the class of ours that it extends, if that holds resources."""
    if not _has_resources(part):
        return None
    base = object.__new__(_our_class(type(part)))
    vars(base).update(vars(part))
    return base


def pickled_on_base(part: Pluggable) -> tuple[Any, ...]:
    """The `__reduce__` of a user's subclass of a class that travels without its resources."""
    return _on_base, (type(part), base_of(part)), attributes_of(part)


def _on_base(cls: Any, base: Any) -> Any:
    part = object.__new__(cls)
    if base is not None:
        vars(part).update({name: vars(base)[name] for name in cls._resources})
    return part


def _has_resources(part: Pluggable) -> bool:
    return bool(part._resources) and vars(part).keys() >= set(part._resources)


def _our_class(cls: type) -> Any:
    return next(filter(is_ours, cls.__mro__))


def _overrides(cls: Any) -> bool:
    return not is_ours(owner(cls, cls._method_to_write))


def _public(part: Pluggable) -> dict[str, Any]:
    return {name: value for name, value in attributes_of(part).items() if name[0] != "_"}


def _saved(value: Any, name: str, within: tuple[int, ...]) -> Any:
    """A scalar as it is, and anything else as [tag, content]. `within` are its containers' ids."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if id(value) not in within:
        within = (*within, id(value))
        if kind in _COLLECTIONS.values():
            items = sorted(value, key=repr) if kind in (set, frozenset) else value
            return [kind.__name__, [_saved(item, name, within) for item in items]]
        if kind in _MAPPINGS.values():
            return [kind.__name__, [_saved(item, name, within) for item in value.items()]]
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_complex():
            return ["cpu-tensor" if value.is_cpu else "tensor", value.detach()]
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufU":
            is_text = value.dtype.kind == "U"
            content = value.tolist() if is_text else torch.from_numpy(np.array(value, order="C"))
            return ["array" if kind is np.ndarray else "array-item", content]
        if isinstance(value, Path):
            return ["path", str(value)]
        if isinstance(value, re.Pattern) and isinstance(value.pattern, str):
            return ["pattern", [value.pattern, value.flags]]
        if isinstance(value, Pluggable):
            return [value._role, value.to_state()]
    problem = "itself" if id(value) in within[:-1] or len(within) == 1 else f"a {kind.__name__}"
    raise TypeError(
        f"the setting {name} cannot be saved, since it holds {problem}. A file holds numbers, "
        "text, tensors, arrays, and lists and dicts of them: keep such a value in its place, and "
        "build the object from that in a functools.cached_property"
    )


def _restored(saved: Any, part: Callable[[str, dict[str, Any]], Any]) -> Any:
    match saved:
        case [tag, items] if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](_restored(item, part) for item in items)
        case [tag, items] if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(_restored(item, part) for item in items))
        case ["tensor" | "cpu-tensor" as tag, tensor]:
            return tensor if tag == "tensor" else tensor.cpu()
        case ["array" | "array-item" as tag, content]:
            array = content.cpu().numpy() if isinstance(content, Tensor) else np.array(content)
            return array if tag == "array" else array[()]
        case ["path", text]:
            return Path(text)
        case ["pattern", [text, flags]]:
            return re.compile(text, flags)
        case ["kernel" | "encoder" as role, state]:
            return part(role, state)
    if type(saved) not in _SCALARS:
        raise ValueError(f"unknown setting {reprlib.repr(saved)}: install a newer phsic-torch")
    return saved


def _equal(first: Any, second: Any) -> bool:
    """Whether two settings are equal. Objects that we cannot look into are left to the probe."""
    if isinstance(first, Pluggable) and isinstance(second, Pluggable):
        return first.same_as(second)
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first.to_dense().cpu(), second.to_dense().cpu())
    if isinstance(first, np.ndarray | np.generic):
        return np.array_equal(first, second)
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_equal(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    if isinstance(first, (*_SCALARS, set, frozenset, Path, re.Pattern)):
        return (first == second) is True or repr(first) == repr(second)  # the latter for NaN
    return type(first).__name__ == type(second).__name__


def _alike(first: Tensor | None, second: Tensor | None) -> bool:
    """Equal as a whole and in each number, but for the rounding that differs between machines."""
    if first is None or second is None:
        return first is second
    first, second = first.cpu(), second.cpu()
    return (
        first.shape == second.shape
        and bool((first - second).norm() <= 0.01 * second.norm())
        and torch.allclose(first, second, rtol=0.01, atol=0.05)
    )
