"""Finds the strings that a template joins from its own literals, with nothing from a request.

Hunyuan's template writes '<|hy_User{}|>'.format(suffix), and K2's writes '<' + tag + '>', where
`suffix` and `tag` are only ever set to literals. Such an expression has a few possible values,
all known before the template runs.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

Replace = Callable[[str, tuple[str, ...]], str | None]
"""Given a joined string and its pieces, returns what should take its place, or None."""

_Values = dict[str, tuple[str, ...]]
"""Each possible value of an expression, with its pieces. Empty if the values are not known."""

_MAX_VALUES = 64
_MAX_LENGTH = 2**14
# A width or an attribute in a field could make formatting costly, so such a format is not known.
_PLAIN_BRACES = re.compile(r"(?:[^{}]|\{\d?\}){0,200}")
_PLAIN_PERCENT = re.compile(r"(?:[^%]|%s){0,200}")


def filter_joined_literals(tree: nodes.Template, name: str, replace: Replace) -> None:
    """Wraps, in place, each such expression for which `replace` has something in the filter `name`.

    The filter's argument maps values to their replacements.
    """
    _Wrapper(_Literals(tree), name, replace).visit(tree)


class _Literals:
    """Works out the possible values of expressions, whichever branches the template takes."""

    def __init__(self, tree: nodes.Template) -> None:
        assigned = {id(each.target): each.node for each in tree.find_all(nodes.Assign)}
        self._bindings: dict[str, list[nodes.Node]] = defaultdict(list)
        for name in tree.find_all(nodes.Name):
            if name.ctx != "load":  # loops, parameters and blocks bind to values that are unknown
                self._bindings[name.name].append(assigned.get(id(name), nodes.Const(None)))
        self._variables: dict[str, _Values] = {}
        for variable in list(self._bindings):  # now, before the caller rewrites the tree
            self._variable(variable)

    def values(self, node: nodes.Node) -> _Values:
        match node:
            case nodes.Const(value=str(text)) | nodes.TemplateData(data=text):
                return {text: (text,)}
            case nodes.Name():
                return self._variable(node.name)
            case nodes.CondExpr() if node.expr2:
                return self._either([node.expr1, node.expr2])
            case nodes.Add() | nodes.Concat():
                return self.joined(_operands(node))
            case nodes.Call(node=nodes.Getattr(attr="format") as method, kwargs=[]):
                return self._combined([method.node, *node.args], _format_braces)
            case nodes.Filter(name="format", kwargs=[]) if node.node:
                return self._combined([node.node, *node.args], _format_percent)
            case nodes.Mod(right=nodes.Tuple() as arguments):
                return self._combined([node.left, *arguments.items], _format_percent)
            case nodes.Mod():
                return self._combined([node.left, node.right], _format_percent)
        return {}

    def joined(self, operands: Sequence[nodes.Node]) -> _Values:
        return self._combined(operands, lambda *pieces: "".join(pieces))

    def _variable(self, name: str) -> _Values:
        if name not in self._variables:
            self._variables[name] = {}  # so one that is built from itself stays unknown
            self._variables[name] = self._either(self._bindings[name])
        return self._variables[name]

    def _either(self, choices: Sequence[nodes.Node]) -> _Values:
        each = [self.values(choice) for choice in choices]
        return {text: (text,) for values in each for text in values} if all(each) else {}

    def _combined(self, operands: Sequence[nodes.Node], combine: Callable[..., str]) -> _Values:
        found: _Values = {}
        for count, pieces in enumerate(itertools.product(*map(self.values, operands))):
            if count == _MAX_VALUES or sum(map(len, pieces)) > _MAX_LENGTH:
                return {}
            try:
                found[combine(*pieces)] = pieces
            except (ValueError, TypeError, IndexError):
                return {}
        return found


class _Wrapper(NodeTransformer):
    def __init__(self, literals: _Literals, name: str, replace: Replace) -> None:
        self._literals, self._name, self._replace = literals, name, replace

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        if isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = self._wrap_runs(node.nodes)
        elif isinstance(node, nodes.Add):
            return _sum(*self._wrap_runs(_operands(node)))
        elif isinstance(node, nodes.Call | nodes.Filter | nodes.Mod):
            values = self._literals.values(node)
            self.generic_visit(node)
            return self._wrap(node, values) or node
        else:
            self.generic_visit(node)
        return node

    def _wrap_runs(self, operands: Sequence[nodes.Expr]) -> list[nodes.Expr]:
        """Wraps each run of known operands, such as all but the first of x + '</' + tag + '>'."""
        wrapped: list[nodes.Expr] = []
        for known, group in itertools.groupby(operands, lambda x: bool(self._literals.values(x))):
            run = list(group)
            values = self._literals.joined(run) if known else {}
            visited: list[Any] = [self.visit(operand) for operand in run]
            whole = self._wrap(nodes.Concat(visited, lineno=run[0].lineno), values)
            wrapped += [whole] if whole else visited
        return wrapped

    def _wrap(self, node: nodes.Expr, values: _Values) -> nodes.Expr | None:
        table = {old: new for old, pieces in values.items() if (new := self._replace(old, pieces))}
        if not table:
            return None
        arguments = [nodes.Const(table)]
        return nodes.Filter(node, self._name, arguments, [], None, None, lineno=node.lineno)


def _operands(node: nodes.Expr) -> list[nodes.Expr]:
    if isinstance(node, nodes.Concat):
        return node.nodes
    backwards = []
    while isinstance(node, nodes.Add):
        backwards.append(node.right)
        node = node.left
    return [node, *reversed(backwards)]


def _sum(total: nodes.Expr, *rest: nodes.Expr) -> nodes.Expr:
    for operand in rest:
        total = nodes.Add(total, operand, lineno=operand.lineno)
    return total


def _format_braces(text: str, *arguments: str) -> str:
    if not _PLAIN_BRACES.fullmatch(text):
        raise ValueError(text)
    return text.format(*arguments)


def _format_percent(text: str, *arguments: str) -> str:
    if not _PLAIN_PERCENT.fullmatch(text):
        raise ValueError(text)
    return text % arguments
