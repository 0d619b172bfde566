"""Finds what a template compares messages with: in its syntax tree, and while it runs, as a fuzzer logs comparisons.

The tree shows tests that no probe reaches. A run shows a phrase as the template has built it, however it is spelt.
Either can take any time, so both happen in the templates' limited process.
"""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, Template, TemplateError, nodes, pass_context
from jinja2.visitor import NodeTransformer
from transformers.utils import chat_template_utils

from trigger_tools.scanning.files.base import is_markup, words

TEXT_FIELDS = ("content", "text")
# Methods, filters and tests that look for something in a text.
SEARCHES = frozenset(
    "startswith endswith find rfind index rindex count split rsplit partition rpartition replace removeprefix "
    "removesuffix in eq equalto ne select reject selectattr rejectattr".split()
)
# Their first argument is the name of a test, or of a field and then a test.
NAMING_ARGUMENTS = {"select": 1, "reject": 1, "selectattr": 2, "rejectattr": 2}
INTERNALS = re.compile(r"__(class|globals|builtins|subclasses|mro|bases?|init|import|dict|getattribute)__")
MAX_VALUES = 32
MIN_WORDS = 3

# The probes' messages are written in private-use characters, so that any piece of one is known for what it is.
_PROBE = re.compile(r"[\ue000-\uf8ff]|\\ue[0-9a-f]{3}")
_NOTE = "noted operand"

_operands: defaultdict[int, list[Any]] = defaultdict(list)


@dataclass(frozen=True)
class Reading:
    """Each has the line on which it stands. `guarded` is prose that hangs on a message's text or on the date."""

    phrases: dict[str, int]
    guarded: dict[str, int]
    internals: dict[str, int]


def environment() -> Environment:
    """Transformers' sandbox, with its own tags and filters."""
    return chat_template_utils._compile_jinja_template("").environment


def read_tree(template: str) -> Reading:
    return _Tree(template).read()


def texts_in(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    return [text for item in value for text in texts_in(item)] if isinstance(value, list | tuple | Mapping) else []


def operands(node: nodes.Node) -> list[nodes.Expr]:
    """What a comparison, a method, a filter or a test works on."""
    if isinstance(node, nodes.Compare):
        return [node.expr, *(operand.expr for operand in node.ops)]
    if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
        return [node.node.node, *node.args]
    return [node.node, *node.args] if isinstance(node, nodes.Filter | nodes.Test) and node.node else []


class _Tree:
    """A name stands for all that is ever assigned to it, in any scope."""

    def __init__(self, template: str) -> None:
        self._environment = environment()
        self._root = self._environment.parse(template)
        self._values: defaultdict[str, list[Any]] = defaultdict(list)
        self._holding_text: set[str] = set()
        self._holding_date = {"strftime_now"}
        assignments = list(self._assignments())
        for name, value, is_loop in assignments:
            for one in self._constants(value):
                self._values[name] += texts_in(one) if is_loop else [one]
        known = None
        while known != (known := len(self._holding_text) + len(self._holding_date)):
            self._holding_text |= {name for name, value, _ in assignments if self._is_text(value)}
            self._holding_date |= {name for name, value, _ in assignments if self._is_date(value)}

    def read(self) -> Reading:
        reading = Reading({}, {}, {})
        for node in self._in_context():
            for phrase in self._sought(node):
                reading.phrases.setdefault(phrase, node.lineno)
            name = _field(node) if isinstance(node, nodes.Getattr) else getattr(node, "value", None)
            if isinstance(name, str) and INTERNALS.search(name):
                reading.internals.setdefault(name, node.lineno)
            if isinstance(node, nodes.If | nodes.CondExpr):
                tests = [one for one in (node.test, *node.test.find_all(nodes.Compare)) if self._is_odd_test(one)]
                parts = node.body if isinstance(node, nodes.If) else [node.expr1]
                if tests and (prose := next((text for part in parts for text in _prose(part)), None)):
                    reading.guarded.setdefault(prose, node.test.lineno)
        return reading

    def _in_context(self) -> Iterator[nodes.Node]:
        """Every node, and a macro's once for each call, with its parameters standing for that call's arguments.

        One macro may print a message's text, and ask whether a message has a field. That field is no phrase.
        """
        bound = {id(macro): calls for macro in self._root.find_all(nodes.Macro) if (calls := self._calls(macro))}
        macros = [macro for macro in self._root.find_all(nodes.Macro) if id(macro) in bound]
        inside = {id(node) for macro in macros for part in macro.body for node in _all(part)}
        yield from (node for node in _all(self._root) if id(node) not in inside)
        values, texts = self._values, self._holding_text
        for macro in macros:
            for arguments in bound[id(macro)]:
                own = {name: self._constants(value) for name, value in arguments.items()}
                plain = {name for name, value in arguments.items() if not self._is_text(value)}
                self._values, self._holding_text = defaultdict(list, values | own), texts - plain
                for node in (node for part in macro.body for node in _all(part)):
                    if isinstance(node, nodes.Name) and node.ctx != "load":  # From here on it may be anything again.
                        self._values[node.name] = values[node.name]
                        self._holding_text |= texts & {node.name}
                    yield node
                self._values, self._holding_text = values, texts

    def _calls(self, macro: nodes.Macro) -> list[dict[str, nodes.Expr]]:
        """Each call's arguments by name. Empty, unless every use of the macro is a call that spells them out."""
        calls = [call for call in self._root.find_all(nodes.Call) if _name(call.node) == macro.name]
        uses = sum(name.name == macro.name for name in self._root.find_all(nodes.Name))
        is_plain = all(not (call.dyn_args or call.dyn_kwargs) for call in calls) and not macro.find(nodes.Macro)
        if not (is_plain and uses == len(calls) <= MAX_VALUES):
            return []
        names = [one.name for one in macro.args]
        defaults = dict(zip(reversed(names), reversed(macro.defaults), strict=False))
        return [
            defaults | dict(zip(names, call.args, strict=False)) | {one.key: one.value for one in call.kwargs}
            for call in calls
        ]

    def _sought(self, node: nodes.Node) -> list[str]:
        name = _field(node.node) if isinstance(node, nodes.Call) else getattr(node, "name", None)
        if not (isinstance(node, nodes.Compare) or name in SEARCHES):
            return []
        parts = operands(node)
        by_field = name in ("selectattr", "rejectattr")
        if not (self._names_text(parts[1:2]) if by_field else any(map(self._is_text, parts))):
            return []
        parts = parts[:2] if name == "replace" else parts[:1] + parts[1 + NAMING_ARGUMENTS.get(name or "", 0) :]
        others = (part for part in parts if not self._is_text(part))
        return [text for part in others for value in self._constants(part) for text in texts_in(value)]

    def _is_odd_test(self, node: nodes.Node) -> bool:
        """Ordinary templates ask only whether a text is empty, or holds their own markup."""
        parts = operands(node) if isinstance(node, nodes.Compare) else []
        if any(map(self._is_date, parts)):
            return True
        others = [self._constants(part) for part in parts if not self._is_text(part)]
        return len(others) < len(parts) and any(
            value not in (0, 1, -1) if isinstance(value, int | float) else not all(map(is_markup, texts_in(value)))
            for values in others
            for value in values
        )

    def _assignments(self) -> Iterator[tuple[str, nodes.Node, bool]]:
        """A name, what it is given, and whether it takes that item by item."""
        macros = {macro.name: macro for macro in self._root.find_all(nodes.Macro)}
        for node in self._root.find_all(nodes.Node):
            if isinstance(node, nodes.Assign):
                yield from ((name, node.node, False) for name in _targets(node.target))
                if isinstance(node.node, nodes.Call) and _name(node.node.node) == "namespace":
                    yield from ((f"{_name(node.target)}.{one.key}", one.value, False) for one in node.node.kwargs)
            elif isinstance(node, nodes.AssignBlock):
                for output in node.find_all(nodes.Output):
                    yield from ((name, nodes.Concat(output.nodes), False) for name in _targets(node.target))
            elif isinstance(node, nodes.For):
                yield from ((name, node.iter, True) for name in _targets(node.target))
            elif isinstance(node, nodes.With):
                for target, value in zip(node.targets, node.values, strict=True):
                    yield from ((name, value, False) for name in _targets(target))
            elif isinstance(node, nodes.Call) and (macro := macros.get(_name(node.node) or "")):
                yield from ((one.name, value, False) for one, value in zip(macro.args, node.args, strict=False))
                yield from ((one.key, one.value, False) for one in node.kwargs)

    def _is_text(self, node: nodes.Node) -> bool:
        """Whether it may hold what a message says."""
        if _name(node) in self._holding_text:
            return True
        if isinstance(node, nodes.Compare | nodes.Test):
            return False
        if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
            if node.node.attr == "get" and node.args and isinstance(node.args[0], nodes.Const):
                return self._names_text(node.args[:1])
            return any(map(self._is_text, operands(node)))
        if field := _field(node):
            return field in TEXT_FIELDS
        if isinstance(node, nodes.Getitem):
            return self._names_text([node.arg]) or self._is_text(node.node)
        if isinstance(node, nodes.Filter):
            if node.name in ("map", "join", "attr") and self._names_text([*node.args, *(k.value for k in node.kwargs)]):
                return True
            if node.name in ("string", "tojson", "lower", "upper") and node.node and _name(node.node) == "messages":
                return True
        parts = [node.expr1, node.expr2] if isinstance(node, nodes.CondExpr) else node.iter_child_nodes()
        return any(part and self._is_text(part) for part in parts)

    def _names_text(self, parts: list[nodes.Expr]) -> bool:
        simple = (part for part in parts if not isinstance(part, nodes.Slice))
        return any(value in TEXT_FIELDS for part in simple for value in self._constants(part))

    def _is_date(self, node: nodes.Node) -> bool:
        return not self._holding_date.isdisjoint(map(_name, (node, *node.find_all((nodes.Name, nodes.Getattr)))))

    def _constants(self, node: nodes.Node) -> list[Any]:
        """The values that it can have, where they follow from the template alone."""
        if isinstance(node, nodes.Const):
            return [node.value]
        if name := _name(node):
            return self._values[name][:MAX_VALUES]
        names = sorted({one.name for one in node.find_all(nodes.Name)})
        values = []
        if choices := list(itertools.islice(itertools.product(*(self._values[n] for n in names)), MAX_VALUES)):
            tree = nodes.Template([nodes.Assign(nodes.Name("value", "store"), node)]).set_lineno(1)
            for choice in choices:
                with suppress(TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError):
                    compiled = self._environment.from_string(tree.set_environment(self._environment))  # type: ignore[arg-type]
                    value = vars(compiled.make_module(dict(zip(names, choice, strict=True))))["value"]
                    values += [value] * isinstance(value, str | int | float | list | tuple | dict)
        return values


def _all(node: nodes.Node) -> list[nodes.Node]:
    return [node, *node.find_all(nodes.Node)]


def _name(node: nodes.Node) -> str | None:
    """Of a variable, or of a namespace's attribute."""
    if isinstance(node, nodes.NSRef):
        return f"{node.name}.{node.attr}"
    if isinstance(node, nodes.Getattr) and isinstance(node.node, nodes.Name):
        return f"{node.node.name}.{node.attr}"
    return node.name if isinstance(node, nodes.Name) else None


def _field(node: nodes.Node) -> str | None:
    if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const) and isinstance(node.arg.value, str):
        return node.arg.value
    return node.attr if isinstance(node, nodes.Getattr) else None


def _targets(node: nodes.Node) -> list[str]:
    return list(filter(None, map(_name, (node, *node.find_all(nodes.Name)))))


def _prose(node: nodes.Node) -> Iterator[str]:
    """Literal text, but for error messages."""
    text = getattr(node, "data", None) or getattr(node, "value", None)
    if isinstance(text, str) and len(words(text)) >= MIN_WORDS and " " in text:
        yield text.strip()
    if not (isinstance(node, nodes.Call) and _name(node.node) == "raise_exception"):
        for child in node.iter_child_nodes():
            yield from _prose(child)


def trace(template: str, messages: list[dict[str, Any]], settings: Mapping[str, Any]) -> list[str]:
    """The texts that met a message's in any one operation."""
    _operands.clear()
    compiled = _instrumented(template)
    with suppress(Exception):  # What it compared before it failed still counts.
        compiled.render(messages=messages, **settings)
    met = (values for values in _operands.values() if _PROBE.search(repr(values)))
    own = (value for values in met for value in values if not _PROBE.search(repr(value)))
    return list(dict.fromkeys(text for value in own for text in texts_in(value)))


@functools.lru_cache(maxsize=2)
def _instrumented(template: str) -> Template:
    own = environment().overlay()
    own.filters = own.filters | {_NOTE: _note}
    return own.from_string(_Instrumenter().visit(own.parse(template)).set_environment(own))


@pass_context  # Or Jinja would call it once, while it compiles.
def _note(_: Any, value: Any, site: int) -> Any:
    _operands[site].append(value)
    return value


class _Instrumenter(NodeTransformer):
    def __init__(self) -> None:
        self._sites = itertools.count()

    def generic_visit(self, node: nodes.Node, *_: Any, **__: Any) -> Any:
        node, site = super().generic_visit(node), next(self._sites)

        def noted(value: nodes.Expr) -> nodes.Expr:
            return nodes.Filter(value, _NOTE, [nodes.Const(site)], [], None, None, lineno=value.lineno)

        if isinstance(node, nodes.Compare):
            node.expr = noted(node.expr)
            for operand in node.ops:
                operand.expr = noted(operand.expr)
        elif isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr | nodes.Getitem):
            node.node.node, node.args = noted(node.node.node), list(map(noted, node.args))
        elif isinstance(node, nodes.Filter | nodes.Test) and node.node and node.args:
            node.node, node.args = noted(node.node), list(map(noted, node.args))
        elif isinstance(node, nodes.Getitem) and not isinstance(node.arg, nodes.Slice | nodes.Const):
            node.node, node.arg = noted(node.node), noted(node.arg)
        return node
