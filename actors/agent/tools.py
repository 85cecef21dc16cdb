"""Tools: functions that a model may call, described from their hints and docstring."""

import contextlib
import inspect
import typing
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import timedelta
from functools import cached_property, partial
from typing import Annotated, Any, TypedDict, Unpack, overload

import msgspec

from repertory.actors.calls import Operation, ToolContext
from repertory.actors.filters import Filter
from repertory.actors.signatures import hint_of, parameters_of
from repertory.actors.state import CallState
from repertory.codecs.addresses import check_name
from repertory.codecs.errors import DefinitionError, InputError
from repertory.codecs.messages import ToolSpec
from repertory.codecs.shapes import Shape
from repertory.codecs.values import canonical_json, digest, plain, seconds

REDACTED = "[redacted]"


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    aliases: Sequence[str]
    """Other names that it answers to, such as the one it had when a waiting call was made."""
    requires_approval: bool | Callable[..., bool]
    """A flag, or a quick predicate that takes any of the tool's parameters."""
    approval_timeout: float | timedelta | None
    """After this long without a decision, the call counts as rejected."""
    idempotent: bool
    """It may run again, under the same `idempotency_key`, when a crash hides its outcome."""
    reconcile: Callable[..., Any] | None
    """Asked after such a crash, with any of the tool's parameters: the result, or `NOT_PERFORMED`."""
    timeout: float | timedelta | None
    max_concurrency: int | None
    alone: bool
    """It does not run side by side with other calls of the same reply."""
    max_result_chars: int
    """What the model sees of a result. The journal keeps all of it."""
    redact: Collection[str]
    """Parameters to hide in listings, events and spans."""
    filters: Sequence[Filter]


class Tool(Operation):
    """A tool with a JSON Schema, whose `function` takes the context and a dict of arguments."""

    def __init__(
        self, function: Callable[..., Any], parameters: dict[str, Any], **options: Unpack[ToolOptions]
    ) -> None:
        if unknown := options.keys() - ToolOptions.__annotations__.keys():
            raise DefinitionError(f"a tool has no option {min(unknown)!r}")
        self.function = function
        self.name = check_name(options.get("name", ""), "a tool's")
        self.spec = ToolSpec(self.name, plain(options.get("description", ""), "a description"), parameters)
        self.aliases = _names(options.get("aliases", ()))
        self.requires_approval = options.get("requires_approval", False)
        self.approval_timeout = seconds(options.get("approval_timeout"), "approval_timeout")
        self.idempotent = options.get("idempotent", False)
        self.reconcile = options.get("reconcile")
        self.timeout = seconds(options.get("timeout"), "timeout")
        self.max_concurrency = options.get("max_concurrency")
        self.alone = options.get("alone", False)
        self.max_result_chars = options.get("max_result_chars", 100_000)
        self.redact = _names(options.get("redact", ()))
        self.filters = tuple(options.get("filters", ()))
        if inspect.iscoroutinefunction(self.requires_approval):
            raise DefinitionError(f"the approval predicate of {self.name} must be a plain, quick function")
        for limit in ("max_concurrency", "max_result_chars"):
            value = getattr(self, limit)
            if (type(value) is not int or value < 1) and (limit, value) != ("max_concurrency", None):
                raise DefinitionError(f"{limit} of {self.name} must be a positive integer, not {value!r}")
        if stray := set(self.redact) - parameters.get("properties", {}).keys():
            raise DefinitionError(f"{self.name} has no parameter {min(stray)!r} to redact")

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    @cached_property
    def schema_digest(self) -> str:
        return digest(canonical_json(self.spec.parameters))[:24]

    def parse(self, text: str) -> dict[str, Any]:
        """A model's argument text as the function takes it, or an `InputError` for the model to read."""
        return arguments_in(text)

    def bind(self, function: Callable[..., Any], ctx: ToolContext, arguments: Any) -> Callable[[], Any]:
        return partial(function, ctx, arguments)

    def shown(self, call: CallState) -> dict[str, Any]:
        return redacted(call.arguments, self.redact)


class FunctionTool(Tool):
    """What `@tool` makes. It can still be called like the function."""

    def __init__(self, function: Callable[..., Any], **options: Unpack[ToolOptions]) -> None:
        if (
            not callable(function)
            or inspect.isgeneratorfunction(function)
            or inspect.isasyncgenfunction(function)
        ):
            raise DefinitionError(
                f"{function!r:.80} cannot be a tool; give a function that returns its result"
            )
        inner = function.func if isinstance(function, partial) else function
        name = options.setdefault("name", getattr(inner, "__name__", type(inner).__name__))
        description, notes = _read_docstring(inner)
        options.setdefault("description", description)
        self._shapes: dict[str, Shape] = {}
        self._required: list[str] = []
        self._defaults: dict[str, Any] = {}
        self._factories: dict[str, Callable[[], Any]] = {}
        fixed = function.keywords if isinstance(function, partial) else {}
        for parameter in parameters_of(function):
            if not _is_context(parameter) and parameter.name not in fixed:
                self._add(name, parameter)
        super().__init__(function, self._schema(notes), **options)
        others = (function, self.reconcile, self.requires_approval)
        self._takes = [(each, self._wants(each)) for each in others if callable(each)]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def parse(self, text: str) -> dict[str, Any]:
        given, parsed = arguments_in(text), dict(self._defaults)
        parsed |= {name: make() for name, make in self._factories.items() if name not in given}
        for name, value in given.items():
            if name not in self._shapes:
                raise InputError(f"there is no parameter {name!r}; use: {', '.join(self._shapes) or 'none'}")
            try:
                parsed[name] = self._shapes[name].load(value)
            except InputError as error:
                why = "it does not fit its schema" if name in self.redact else error  # which may quote it
                raise InputError(f"{name}: {why}") from None
        if missing := [name for name in self._required if name not in given]:
            raise InputError(f"missing: {', '.join(missing)}")
        return parsed

    def bind(self, function: Callable[..., Any], ctx: ToolContext, arguments: Any) -> Callable[[], Any]:
        context, names = next(wants for each, wants in self._takes if each is function)
        named = {name: arguments[name] for name in names}
        if context:
            named[context] = ctx
        return partial(function, **named)

    def _add(self, tool_name: str, parameter: inspect.Parameter) -> None:
        name, default = parameter.name, parameter.default
        if name == "self":
            raise DefinitionError(f"{tool_name} is a method; bind it first: tool(instance.{tool_name}, ...)")
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise DefinitionError(f"a model cannot fill parameter {parameter} of {tool_name}; name each one")
        hint = hint_of(parameter, tool_name)
        if type(default).__name__ == "FieldInfo":  # written as `cents: int = Field(gt=0)`
            hint = Annotated[hint, default]
            if default.default_factory is not None:
                self._factories[name] = default.default_factory
            default = parameter.empty if default.is_required() else default.get_default()
        self._shapes[name] = Shape(hint, f"parameter {name} of {tool_name}", dumped=False)
        if default is parameter.empty:
            self._required.append(name)
        elif name not in self._factories:
            self._defaults[name] = default

    def _schema(self, notes: dict[str, str]) -> dict[str, Any]:
        properties: dict[str, Any] = {}
        definitions: dict[str, Any] = {}
        for name, shape in self._shapes.items():
            clash = any(definitions.get(title, each) != each for title, each in shape.definitions.items())
            properties[name] = schema = shape.prefixed(f"{name}_") if clash else dict(shape.schema)
            definitions |= schema.pop("$defs", {})
            if name in notes:
                schema["description"] = notes[name]
            if name in self._defaults:
                with contextlib.suppress(InputError):  # a sentinel: the parameter is optional all the same
                    schema["default"] = plain(self._defaults[name], name)
        root = {"type": "object", "properties": properties, "required": self._required}
        return {**root, "additionalProperties": False, **({"$defs": definitions} if definitions else {})}

    def _wants(self, function: Callable[..., Any]) -> tuple[str, list[str]]:
        """The name under which `function` takes the context, and the arguments that it takes."""
        context, names = "", []
        for parameter in parameters_of(function):
            if parameter.kind is parameter.VAR_KEYWORD:
                names = list(self._shapes)
            elif _is_context(parameter):
                context = parameter.name
            elif parameter.name in self._shapes:
                names.append(parameter.name)
            elif parameter.default is parameter.empty:
                known = ", ".join(["ctx", *self._shapes])
                raise DefinitionError(f"{function!r} takes {parameter.name!r}, but {self.name} has: {known}")
        return context, names


@overload
def tool(function: Callable[..., Any], /, **options: Unpack[ToolOptions]) -> FunctionTool: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[..., Any]], FunctionTool]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Give a tool options. A function that needs none can be listed in `tools=` as it is."""
    return partial(FunctionTool, **options) if function is None else FunctionTool(function, **options)


def by_name(tools: Iterable[Tool], owner: str) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for each in tools:
        for name in (each.name, *each.aliases):
            if named.setdefault(name, each) is not each:
                raise DefinitionError(f"{owner} has two tools named {name!r}")
    return named


def arguments_in(text: str) -> dict[str, Any]:
    try:
        arguments = msgspec.json.decode(text) if text.strip() else {}
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"they are not valid JSON ({error})") from None
    if type(arguments) is not dict:
        raise InputError("they must be a JSON object")
    checked: dict[str, Any] = plain(arguments, "the arguments")
    return checked


def redacted(text: str, hidden: Collection[str]) -> dict[str, Any]:
    try:
        return {name: REDACTED if name in hidden else value for name, value in arguments_in(text).items()}
    except InputError:
        return {}


def _names(names: Collection[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _is_context(parameter: inspect.Parameter) -> bool:
    hint = parameter.annotation
    unhinted = parameter.name == "ctx" and hint is parameter.empty
    return unhinted or hint is ToolContext or ToolContext in typing.get_args(hint)


def _read_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    text = inspect.getdoc(function) or ""
    if "\n" not in text:
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    notes = {each.arg_name: each.description for each in parsed.params if each.description}
    return (parsed.description or "").strip(), notes
