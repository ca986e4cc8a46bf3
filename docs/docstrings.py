"""The API reference: a Markdown page for a module, made from its docstrings.

Modules are imported rather than parsed, because factories make some functions and classes.
"""

import enum
import functools
import importlib
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace

_EXAMPLE = re.compile(r"^ *>>> .*(?:\n.+)*", re.M)
_SECTION = re.compile(r"^([A-Z][a-z]+(?: [A-Za-z]+)?):\n((?: {4}.*(?:\n|$))+)", re.M)
_SECTIONS_OF_NAMES = ("Args", "Keyword Args", "Attributes", "Raises", "Warns")
_PROPERTIES = (property, functools.cached_property)
_WIDTH = 80


def module_page(name: str) -> str:
    """The page of the module with that dotted name: an entry for each name in its `__all__`."""
    module = importlib.import_module(name)
    parts = [f"# {name}", as_markdown(inspect.getdoc(module))]
    for member in sorted(module.__all__, key=str.lower):
        parts += _entry(name, member, getattr(module, member))
    return "\n\n".join(parts)


def as_markdown(docstring: str | None) -> str:
    """A docstring, with its Google-style sections as lists and its `>>>` examples fenced."""
    text = _SECTION.sub(_section, docstring or "")
    return _EXAMPLE.sub(lambda example: f"\n```pycon\n{textwrap.dedent(example[0])}\n```", text)


def _section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2])
    if title in _SECTIONS_OF_NAMES:
        # One entry may cover several names, as in "a, b: The operands."
        body = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", body, flags=re.M)
    return f"\n**{title}**\n\n{body}"


def _entry(owner: str, name: str, value: object, level: int = 2) -> Iterator[str]:
    """The paragraphs that describe one public name, and then its members."""
    yield f"{'#' * level} `{name}` {{#{owner}.{name}}}"
    if isinstance(value, SimpleNamespace):
        for member, inner in vars(value).items():
            yield from _entry(owner, f"{name}.{member}", inner, level=3)
    elif isinstance(value, ModuleType):
        yield as_markdown(inspect.getdoc(value))
        if members := getattr(value, "__all__", None):
            yield f"This module has {', '.join(f'`{member}`' for member in members)}."
    elif isinstance(value, enum.EnumType):
        yield as_markdown(value.__doc__)
        yield f"Members: {', '.join(f'`{member}`' for member in value.__members__)}."
    elif isinstance(value, _PROPERTIES):
        yield as_markdown(inspect.getdoc(value))
    elif inspect.isclass(value) or inspect.isroutine(value):
        yield _signature(name, value)
        yield as_markdown(inspect.getdoc(value))
        if inspect.isclass(value):
            yield from _members(owner, name, value)
    elif type(value).__repr__ is not object.__repr__ and not callable(value):
        yield f"The constant `{value!r}`."
    else:
        yield as_markdown(inspect.getdoc(value))
        yield from _members(owner, name, type(value))


def _members(owner: str, name: str, cls: type) -> Iterator[str]:
    """The entries of a class's public methods and properties, but not of other libraries'."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith(("npu_emu", "precision"))]
    for member in sorted({key for base in ours for key in vars(base) if key[0] != "_"}):
        value = getattr(cls, member, None)
        if inspect.isfunction(value) or inspect.ismethod(value) or isinstance(value, _PROPERTIES):
            yield from _entry(owner, f"{name}.{member}", value, level=3)


def _signature(name: str, function: Callable[..., object]) -> str:
    """A code block with the parameters and their defaults. Annotations would name internals."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # A built-in constructor, such as an exception's.
        return ""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    text = name + str(inspect.Signature(parameters))
    text = re.sub(r"<(\w+\.\w+): [^>]*>", r"\1", text)  # An enum's member, as one writes it.
    text = re.sub(r"<[^<>]*>", "...", text)  # A default that has no literal.
    return f"```python\n{textwrap.fill(text, _WIDTH, subsequent_indent='    ')}\n```"
