"""A model's tree of modules, in which a wrapper stands aside for the module that it holds."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from lockstep.torch import _peft

# Where torch's checkpoint_wrapper and PEFT's wrappers keep their module. No tensor's name has them.
_HOLDERS = ("_checkpoint_wrapped_module", *_peft.HOLDERS)


def modules_of(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """As named_modules, but without the wrappers."""
    return ((path, nested[-1]) for path, nested in _walk(module, ""))


def contents_of(model: nn.Module) -> tuple[dict[str, nn.Module], dict[str, list[nn.Module]]]:
    """The modules by their paths, and PEFT's wrappers of those that have some."""
    modules, wrappers = {}, {}
    for path, (*around, module) in _walk(model, ""):
        modules[path] = module
        if of_peft := [each for each in around if _peft.is_peft(each)]:
            wrappers[path] = of_peft
        for wrapper in of_peft:
            _peft.require_mergeable(path, wrapper)
    return modules, wrappers


def _walk(module: nn.Module, path: str) -> Iterator[tuple[str, list[nn.Module]]]:
    nested = nesting(module)
    yield path, nested
    for name, child in nested[-1]._modules.items():
        if child is not None:
            yield from _walk(child, join(path, name))


def nesting(module: nn.Module) -> list[nn.Module]:
    """The module, the one that it wraps, and so on."""
    for holder in _HOLDERS:
        if (inner := module._modules.get(holder)) is not None:
            return [module, *nesting(inner)]
    return [module]


def call_wrapped(wrapper: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The slots apply what the wrapper adds."""
    return nn.Module.__call__(nesting(wrapper)[1], *args, **kwargs)


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name
