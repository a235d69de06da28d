"""One variable of a formula, such as ``log(age)``: its evaluator and its coding."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from simstudy.core.arrays import Columns
from simstudy.core.errors import InputError
from simstudy.formula.break_points import BreakPoints, find_break_points
from simstudy.formula.functions import (
    CODING_PARAMETERS,
    Evaluator,
    compile_node,
    get_column,
    read_arguments,
)
from simstudy.formula.levels import is_logical
from simstudy.formula.syntax import (
    COMPARISONS,
    Call,
    Constant,
    Name,
    Node,
    format_node,
    list_variables,
    parse_syntax,
)

_CATEGORY_CODINGS = ("C", "factor", "as.factor", "relevel")


@dataclass(frozen=True)
class Expression:
    """A column or a function of columns. Two are equal if their canonical text is."""

    text: str
    is_column: bool
    node: Node = field(compare=False, repr=False)
    """The tree that `evaluate` computes: the expression, or the first argument of `coding`."""
    variables: tuple[str, ...] = field(compare=False)
    evaluate: Evaluator = field(compare=False, repr=False)
    coding: str = field(default="", compare=False)
    """Empty, or "C" (any spelling of a category), "ns", "bs", "poly", "scale" or "offset"."""
    arguments: dict[str, Any] = field(default_factory=dict, compare=False)

    @classmethod
    def from_column(cls, name: str) -> Self:
        """Return the expression that reads the column `name`."""
        node = Name(name if name.isidentifier() else f"`{name}`")
        return cls(name, True, node, (name,), lambda columns: get_column(columns, name))

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `text` as arithmetic, in which + and * have their ordinary meanings."""
        return cls.from_node(parse_syntax(text))

    @classmethod
    def from_node(cls, root: Node) -> Self:
        """Compile a syntax tree. Raise `InputError` if it calls a function that is not allowed."""
        if isinstance(root, Name):
            return cls.from_column(root.name)
        node: Node = root
        coding = ""
        arguments: dict[str, Any] = {}
        while isinstance(node, Call) and node.function in CODING_PARAMETERS:
            inner_coding = "C" if node.function in _CATEGORY_CODINGS else node.function
            if coding and not coding == inner_coding == "C":  # only as in relevel(factor(x), 2)
                break
            coding = inner_coding
            arguments = read_arguments(node, CODING_PARAMETERS[node.function]) | arguments
            node = node.arguments[0]
        evaluate = compile_node(node)
        if not (variables := list_variables(node)):
            raise InputError(f"The term '{format_node(root)}' names no column.")
        return cls(format_node(root), False, node, variables, evaluate, coding, arguments)

    @cached_property
    def label(self) -> str:
        """The stem of its columns' names. ``as.numeric(g)`` is the same column as ``g``."""
        match self.node:
            case Call("as.numeric", [Name() as column]) if not self.coding:
                return column.name
            case Call("as.numeric", [Call("I") as inner]) if not self.coding:
                return format_node(inner)
        return self.text

    @property
    def category_variables(self) -> tuple[str, ...]:
        """The column that this declares to be categorical, as ``factor(site)`` does, if any."""
        return self.variables if self.coding == "C" and isinstance(self.node, Name) else ()

    @property
    def needs_data(self) -> bool:
        """Whether its coding derives levels, knots or a scale that the formula does not fix."""
        arguments = self.arguments
        match self.coding:
            case "ns" | "bs":
                return not {"knots", "bounds"} <= arguments.keys()
            case "poly":
                return not (arguments.get("raw") is True or "coefs" in arguments)
            case "scale":
                return any(arguments.get(name, True) is True for name in ("center", "scale"))
        return self.coding == "C"

    @cached_property
    def break_points(self) -> BreakPoints:
        """Where the expression is not smooth in time."""
        return find_break_points(self.node)

    def is_logical(self, columns: Columns) -> bool:
        """Return whether R would evaluate the expression to TRUE and FALSE.

        A column that `columns` lacks is taken to be numeric.
        """
        return _is_logical_node(self.node, columns)

    def __reduce__(self) -> tuple[Callable[[str], Self], tuple[str]]:
        return (self.from_column if self.is_column else self.parse), (self.text,)


def _is_logical_node(node: Node, columns: Columns) -> bool:
    match node:
        case Name():
            return node.name in columns and is_logical(np.asarray(columns[node.name]))
        case Constant(value):
            return isinstance(value, bool)
        case Call("I", [*results]) | Call("ifelse", [_, *results]):
            return all(_is_logical_node(result, columns) for result in results)
    return node.function in (*COMPARISONS, "&", "|", "!", "%in%")
