"""capi/lockstep.h, through cffi. The build leaves the preprocessed header beside the library."""

import collections
import functools
import types
from collections.abc import Callable
from importlib import resources
from typing import Any

import cffi

_FOLDER = resources.files("lockstep") / "lib"

ffi: Any = cffi.FFI()
ffi.cdef((_FOLDER / "lockstep.cdef").read_text())

# The enums of the header, which need no library.
constants: Any = ffi.dlopen(None)

# From an address. C takes a void* for any other pointer.
pointer: Callable[[int], Any] = functools.partial(ffi.cast, ffi.typeof("void*"))


def _struct(name: str) -> Any:
    """A named tuple that cffi passes as that struct. What is left out is zero."""
    fields = ffi.typeof(f"lockstep_{name}").fields
    zeros = [_zero(field.type) for _, field in fields]
    title = name.title().replace("_", "")
    return collections.namedtuple(title, [key for key, _ in fields], defaults=zeros)


def _zero(kind: Any) -> Any:
    """cffi does not clear what an argument's initializer leaves out."""
    if kind.kind == "struct":
        return tuple(_zero(field.type) for _, field in kind.fields)
    return ffi.NULL if kind.kind == "pointer" else 0


Entries = _struct("entries")
Keys = _struct("keys")
Matrix = _struct("matrix")
Places = _struct("places")
Precision = _struct("precision")
Recurrences = _struct("recurrences")
RopeForm = _struct("rope_form")
RoutingRule = _struct("routing_rule")
Sequences = _struct("sequences")
StreamRule = _struct("stream_rule")
Weight = _struct("weight")


def text(characters: Any) -> str:
    return str(ffi.string(characters).decode(errors="replace"))


def load(path: str) -> Any:
    """The library's functions, which raise RuntimeError where they would return -1."""
    # cffi would unload it at exit, while its threads still run.
    loaded = ffi.dlopen(path, ffi.RTLD_NOW | ffi.RTLD_NODELETE)

    def checked(function: Any) -> Any:
        def call(*arguments: Any) -> None:
            if function(*arguments) != 0:
                raise RuntimeError(text(loaded.lockstep_error()))

        return call if ffi.typeof(function).result.cname == "int" else function

    names = (name for name in dir(loaded) if name.startswith("lockstep_"))
    return types.SimpleNamespace(**{name: checked(getattr(loaded, name)) for name in names})


@functools.cache
def library() -> Any:
    return load(str(_FOLDER / "liblockstep.so"))
