"""The parameters of users' functions, whose annotations may name types that exist only for a type checker."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from repertory.actors.calls import ToolContext
from repertory.codecs.errors import DefinitionError


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """An annotation that cannot be evaluated stays a text, and matters only to `hint_of`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError as error:
        raise DefinitionError(f"the signature of {function!r} cannot be read: {error}") from None
    for index, parameter in enumerate(parameters):
        if type(parameter.annotation) is str:
            with contextlib.suppress(Exception):
                hint = eval(parameter.annotation, {"ToolContext": ToolContext} | _globals_of(function))
                parameters[index] = parameter.replace(annotation=hint)
    return parameters


def hint_of(parameter: inspect.Parameter, owner: str) -> Any:
    if type(parameter.annotation) is str:
        raise DefinitionError(
            f"parameter {parameter.name} of {owner} has the type {parameter.annotation!r}, which is needed "
            "at run time; define or import it earlier, at the top level and outside `if TYPE_CHECKING`"
        )
    return Any if parameter.annotation is parameter.empty else parameter.annotation


def _globals_of(function: Callable[..., Any]) -> dict[str, Any]:
    inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
    return getattr(inner, "__globals__", None) or vars(sys.modules[inner.__module__])
