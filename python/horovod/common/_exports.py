"""Turns the methods that adapters share into the plain functions that Horovod's modules have."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Protocol, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class Decorator(Protocol):
    def __call__(self, func: F) -> F: ...


def as_function(method: F, module: str) -> F:
    """A function with the method's parameters, which pickle finds in `module`.

    It is compiled from its signature, since `*args` would slow each call and hide the parameters
    from code that reads `__code__`.
    """
    name = method.__name__
    parameters = list(inspect.signature(method).parameters.values())
    listed = ", ".join("**" * (p.kind is p.VAR_KEYWORD) + p.name for p in parameters)
    scope: dict[str, Any] = {"__name__": module, "method": method}
    source = f"def {name}({listed}): return method({listed})"
    exec(compile(source, f"<{module}.{name}>", "exec"), scope)
    function = scope[name]
    function.__defaults__ = tuple(p.default for p in parameters if p.default is not p.empty)
    function.__doc__, function.__annotations__ = method.__doc__, dict(method.__annotations__)
    return cast(F, function)
