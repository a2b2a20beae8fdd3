"""Ties the parts of the forward pass to a model's modules, by the names of its tensors."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NoReturn

import torch
from torch import nn

from lockstep.torch import _devices, _peft
from lockstep.torch._plan import Plan
from lockstep.torch.layers.slot import Slot, check_adapters, require_still_tied
from lockstep.torch.layers.tree import call_wrapped, contents_of, join, nesting


class Forward:
    """A module's forward method. Under torch.compile it runs eagerly, with all it calls."""

    def __init__(self, function: Callable[..., Any], binding: "Binding") -> None:
        self._function, self.binding = function, binding

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _devices.cpu_computes(self.binding.plan.chosen_arithmetic):
            return self._function(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainers read it to choose what to pass."""
        return inspect.signature(self._function)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of one module, such as PEFT makes, must not bring the whole model along."""
        if not any(id(self.binding.modules.get(path)) in memo for path in ("", "model")):
            return _orphaned
        memo[id(self)] = twin = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def _orphaned(*_: Any, **__: Any) -> NoReturn:
    raise TypeError("this module was copied out of an aligned model; copy the whole model instead")


def _is_ours(forward: Any) -> bool:
    return forward is _orphaned or isinstance(forward, Forward)


class Site:
    """A place in the model's tree of modules."""

    def __init__(self, binding: "Binding", path: str, text_path: str) -> None:
        """`text_path` is the same place in a model that has nothing but its text part."""
        self.binding, self.path, self._text_path = binding, path, text_path
        self.children: list[Site] = []
        self.slots: list[Slot] = []  # that are read while this module runs
        self.part: Part | None = None  # that runs there
        self.idle: list[str] = []  # the paths of modules below it that never run

    @property
    def module(self) -> Any:
        return self.binding.modules[self.path]

    @property
    def outermost(self) -> Any:
        """What stands there now: the module, or a wrapper of it."""
        parent, _, name = self.path.rpartition(".")
        return self.binding.modules[parent]._modules[name]

    def child(self, name: str, *, is_text_part: bool = False) -> "Site":
        text_path = self._text_path if is_text_part else join(self._text_path, name)
        self.children.append(Site(self.binding, join(self.path, name), text_path))
        return self.children[-1]

    def spelling(self, names: list[str]) -> str:
        """Whichever of a tensor's names the model has, or else the last."""
        held = (name for name in names if join(self.path, name) in self.binding.owners)
        return next(held, names[-1])

    def tensor(self, name: str, *shape: int, fp32: bool = False, tied: bool = False) -> Slot:
        name, text_name = join(self.path, name), join(self._text_path, name)
        if name not in self.binding.owners:
            raise _not_described(name, "absent", list(shape))
        wrappers = self.binding.wrappers.get(name.rpartition(".")[0], [])
        slot = Slot(name, self.binding.owners[name], wrappers, fp32=fp32, tied=tied)
        if slot.shape != shape:
            raise _not_described(name, list(slot.shape), list(shape))
        self.slots.append(slot)
        self.binding.slots[text_name] = slot
        return slot

    def leave_unused(self, name: str) -> None:
        """For a module that the model may have, although nothing ever calls it."""
        self.idle.append(path := join(self.path, name))
        prefix = path + "."
        self.binding.unused |= {each for each in self.binding.owners if each.startswith(prefix)}

    def freeze(self) -> None:
        """For a module whose parameters get no gradient, which DDP would wait for."""
        self.binding.frozen.append(self.path)

    def walk(self) -> Iterator["Site"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def call(self, *args: Any, **kwargs: Any) -> Any:
        # Some releases of transformers checkpoint in __call__, and others in forward. We do that.
        return nn.Module.__call__(self.outermost, *args, **kwargs)


class Part:
    """A piece of the forward pass. Calling it calls its module, which runs `forward`."""

    # The module of torch.nn that computes the same, if there is one.
    LIKE: ClassVar[type[nn.Module] | None] = None
    forward: Callable[..., Any]

    def __init__(self, site: Site) -> None:
        self.site, self.plan = site, site.binding.plan
        site.part = self
        if self.LIKE and (module := site.binding.modules.get(site.path)) is not None:
            _require_like(site.path, module, self.LIKE)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.site.call(*args, **kwargs)


class Binding:
    """A model's modules and tensors by name, and which of them the parts have taken.

    Make the parts under `root`, and then call `finish`. Nothing changes the model before `install`.
    """

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self.model, self.plan = model, plan
        self.modules, self.wrappers = contents_of(model)
        self.owners = dict(_owners(self.modules))  # by the name of each tensor
        self.slots: dict[str, Slot] = {}  # by the names that they have in a text model
        self.unused: set[str] = set()
        self.frozen: list[str] = []
        self.root = Site(self, "", "")

    def finish(self, *, other_heads: bool) -> None:
        """Every tensor must be accounted for, or the daemon would compute without it.

        With `other_heads` the root may have modules beside ours, such as a value head.
        """
        ours = {site.path.partition(".")[0] for site in self.root.children}
        known = self.unused | {slot.name for slot in self.slots.values()}
        for name, owner in self.owners.items():
            beside = other_heads and name.partition(".")[0] not in ours
            if not (name in known or beside):
                shape = getattr(owner, name.rpartition(".")[2]).shape
                raise _not_described(name, list(shape), "absent")
        check_adapters(self.slots)

    def each_wrapper(self) -> list[tuple[str, nn.Module]]:
        return [(path, each) for path, wrappers in self.wrappers.items() for each in wrappers]

    def require_unpatched(self) -> None:
        for path, module in [*self.modules.items(), *self.each_wrapper()]:
            if "forward" in vars(module) and not _is_ours(module.forward):
                raise TypeError(
                    f"the forward of {path or 'the model'} has been replaced, as device_map and "
                    "kernel patches do; call align first, on a model that is on one device"
                )

    def install(self) -> None:
        for module in self.model.modules():
            if _is_ours(vars(module).get("forward")):
                del module.forward
        for site in self.root.walk():
            if site.part:
                site.module.forward = Forward(site.part.forward, self)
        self.freeze()
        for _, wrapper in self.each_wrapper():
            _peft.upcast(wrapper)
            wrapper.forward = Forward(functools.partial(call_wrapped, wrapper), self)

    def freeze(self) -> None:
        """The modules that get no gradient. PEFT's set_adapter unfreezes their adapters."""
        for path in [*self.frozen, *(name.rpartition(".")[0] for name in self.unused)]:
            for module in self.modules[path], *self.wrappers.get(path, []):
                module.requires_grad_(False)

    def require_unchanged(self) -> None:
        """A resized vocabulary, an adapter or a kernel patch would go unused, or be misread.

        The root may gain modules, such as a value head, and trainers wrap its forward method.
        """
        modules, wrappers = contents_of(self.model)
        live = {
            path: module
            for path, module in modules.items()
            if path.partition(".")[0] in self.modules
        }
        for path in self.modules | live:
            rewrapped = wrappers.get(path) != self.wrappers.get(path)
            if rewrapped or live.get(path) is not self.modules.get(path):
                raise _replaced(path)
        for path, wrapper in self.each_wrapper():
            if not isinstance(vars(wrapper).get("forward"), Forward):
                raise _replaced(path)
        _peft.require_plain_call(self.each_wrapper())
        for site in self.root.walk():
            self.require_installed(site)
        tensors = {name for name, owner in _owners(live) if owner is not self.model}
        if changed := tensors ^ self.owners.keys():
            raise _replaced(min(changed))
        for slot in self.slots.values():
            if slot.tensor.shape != slot.shape:
                raise ValueError(
                    f"{slot.name} has the shape {list(slot.tensor.shape)}, and had "
                    f"{list(slot.shape)} at align; call align again"
                )
        require_still_tied(self.slots)

    def require_installed(self, site: Site) -> None:
        if site.path and site.part:
            forward = vars(nesting(site.outermost)[-1]).get("forward")
            if not isinstance(forward, Forward) or forward.binding is not self:
                raise _replaced(site.path)


def bindings_in(model: nn.Module) -> list[Binding]:
    """Of the aligned models in a module, under any wrappers."""
    forwards = (vars(module).get("forward") for module in model.modules())
    return list(dict.fromkeys(each.binding for each in forwards if isinstance(each, Forward)))


def binding_of(model: nn.Module, caller: str) -> Binding:
    """Of the one aligned model in a module. `caller` names the function that needs it."""
    found = bindings_in(model) if isinstance(model, nn.Module) else []
    if len(found) != 1:
        raise TypeError(
            f"{caller} takes one aligned model, and this {type(model).__name__} holds "
            f"{len(found) or 'none; call lockstep.torch.align first'}"
        )
    return found[0]


def _owners(modules: dict[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """The name of each tensor of the state_dict, and its module."""
    for path, module in modules.items():
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield join(path, name), module


def _replaced(name: str) -> TypeError:
    return TypeError(f"{name} has been replaced since align; call align again")


def _not_described(name: str, found: object, expected: object) -> ValueError:
    return ValueError(
        f"{name} is {found} in the model and {expected} by its config; make the config describe "
        "the model, and serve that"
    )


def _require_like(path: str, module: nn.Module, like: type[nn.Module]) -> None:
    """Of torch's own modules we know what they compute, and that a subclass computes otherwise."""
    cls = type(module)
    base = next(each for each in cls.__mro__ if each.__module__.startswith("torch.nn."))
    if base is not nn.Module and cls.forward is not like.forward:
        raise TypeError(
            f"{path} is a {cls.__module__}.{cls.__qualname__}, whose arithmetic align does not "
            f"know; the daemon has a plain {like.__name__} there"
        )
