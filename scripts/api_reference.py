"""Renders the public API's signatures and Google-style docstrings as Markdown."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from typing import Any

_MODULES = ("simclr", "simclr.export", "feature_eval")
_HEAD = """\
# API reference

These are all the public names. [Use it from Python](python.md) is the guide to them, and
[Settings](settings.md) lists the keywords that `**settings` takes. Bad input raises a `UserError`,
which is a `ValueError`. `make docs` generates this page from the docstrings."""
_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Examples?|Notes?):\n", re.MULTILINE)
_LIST_SECTIONS = ("Args", "Attributes", "Raises")
_MAX_SIGNATURE_WIDTH = 100


def api_blocks() -> Iterator[str]:
    """Yields the paragraphs of docs/api.md."""
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in map(import_module, _MODULES)
        for name in module.__all__
    }
    yield _HEAD
    rows = (
        f"| [`{name}`](#{name.replace('.', '').lower()}) | {_summary(item)} |"
        for name, item in public.items()
    )
    yield "\n".join(["| name | summary |", "| --- | --- |", *rows])
    for name, item in public.items():
        yield from entry_blocks(name, item)


def entry_blocks(name: str, item: Any) -> Iterator[str]:
    """Yields the paragraphs that describe a function, or a class and its documented methods.

    A method or property counts as documented if its docstring has a section such as `Args:`, or
    if the class's docstring names it in backticks. The constructor is shown if its arguments are.
    """
    docstring = inspect.cleandoc(item.__doc__ or "")
    yield f"## `{name}`"
    if not inspect.isclass(item):
        yield _signature(name, item)
        yield from _docstring_blocks(docstring)
        return
    constructor = inspect.cleandoc(getattr(vars(item).get("__init__"), "__doc__", None) or "")
    if "Args:" in constructor:
        docstring += f"\n\n{constructor}"
    if "Args:" in docstring:
        yield _signature(f"class {name}", item.__init__)
    yield from _docstring_blocks(docstring)
    for key, member in vars(item).items():
        # Properties, cached properties and class methods each wrap the function in their own way.
        wrapped = (getattr(member, each, None) for each in ("fget", "func", "__func__"))
        function = next(filter(None, wrapped), member)
        if key.startswith("_") or not inspect.isfunction(function):
            continue
        text = inspect.cleandoc(function.__doc__ or "")
        if text and (_SECTION.search(text) or re.search(rf"`{key}[`(]", docstring)):
            yield f"### `{item.__name__}.{key}`"
            if callable(getattr(item, key)):
                yield _signature(key, function)
            yield from _docstring_blocks(text)


def _summary(item: Any) -> str:
    first_paragraph = inspect.cleandoc(item.__doc__ or "").partition("\n\n")[0]
    return " ".join(first_paragraph.split()).replace("|", r"\|")


def _signature(name: str, function: Any) -> str:
    """Formats a signature from the source, so that it is the same in every version of Python."""
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(node, ast.FunctionDef)
    given = node.args
    positional = given.posonlyargs + given.args
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    parameters = [
        _parameter(argument, default)
        for argument, default in zip(positional, defaults, strict=True)
        if argument.arg not in ("self", "cls")
    ]
    if given.vararg or given.kwonlyargs:
        parameters.append(f"*{_parameter(given.vararg) if given.vararg else ''}")
    parameters += map(_parameter, given.kwonlyargs, given.kw_defaults)
    if given.kwarg:
        parameters.append(f"**{_parameter(given.kwarg)}")
    returns = f" -> {_type(node.returns)}" if node.returns and node.name != "__init__" else ""
    text = f"{name}({', '.join(parameters)}){returns}"
    if len(text) > _MAX_SIGNATURE_WIDTH:
        text = "\n".join([f"{name}(", *(f"    {each}," for each in parameters), f"){returns}"])
    return f"```python\n{text}\n```"


def _parameter(argument: ast.arg, default: ast.expr | None = None) -> str:
    annotation = f": {_type(argument.annotation)}" if argument.annotation else ""
    return argument.arg + annotation + (f" = {ast.unparse(default)}" if default else "")


def _type(annotation: ast.expr) -> str:
    """Formats an annotation without the quotes of a forward reference."""
    return (
        str(annotation.value) if isinstance(annotation, ast.Constant) else ast.unparse(annotation)
    )


def _docstring_blocks(docstring: str) -> Iterator[str]:
    introduction, *sections = _SECTION.split(docstring)
    yield introduction.strip()
    for title, text in zip(sections[::2], sections[1::2], strict=True):
        # A section ends at the first line that is not indented.
        indented, *after = re.split(r"^(?=\S)", text, maxsplit=1, flags=re.MULTILINE)
        body = textwrap.dedent(indented).strip()
        if title in _LIST_SECTIONS:
            items = (" ".join(each.split()) for each in re.split(r"\n(?=\S)", body))
            body = "\n".join(re.sub(r"^(.+?): ", r"- `\1`: ", item) for item in items)
        elif title.startswith("Example") and "```" not in body:
            body = f"```{'pycon' if '>>>' in body else 'python'}\n{body}\n```"
        yield f"**{title}**\n\n{body}"
        yield from map(str.strip, after)
