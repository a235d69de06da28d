"""The fixed set of functions that a formula may call, and the evaluation of a syntax tree.

Every function accepts complex numbers, so that a complex step gives exact derivatives in time.
NumPy orders complex numbers by real part first, which gives the right-hand derivative at a kink.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from simstudy.core import limits
from simstudy.core.arrays import Column, Columns
from simstudy.core.errors import InputError, suggest_choice
from simstudy.formula.levels import format_level, mark_level_order
from simstudy.formula.syntax import Call, Constant, Name, Node, format_node

type Evaluator = Callable[[Columns], Any]

CODING_PARAMETERS = {
    "C": ("reference",),
    "factor": ("levels", "reference"),
    "as.factor": (),
    "relevel": ("reference",),
    "ns": ("df", "knots", "bounds"),
    "bs": ("df", "knots", "bounds"),
    "poly": ("degree", "coefs", "raw"),
    "scale": ("center", "scale"),
    "offset": (),
}
"""The optional parameters of the functions that code a term, and so must be outermost."""
_CUT_PARAMETERS = ("breaks", "labels", "include.lowest", "right")
_PARAMETER_ALIASES = {"ref": "reference", "Boundary.knots": "bounds"}
_FUNCTION_HINTS = {
    "strata": "Give strata as an option, as strata='site'.",
    "Surv": "Give only the covariates, as hazard='age + severe'.",
    "max": "Write pmax(), as in pmax(time - 2, 0).",
    "min": "Write pmin(), as in pmin(time, 2).",
    "interaction": "Write a*b.",
    "ordered": "Write factor(x, levels=c('low', 'high')).",
    **dict.fromkeys(("s", "rcs", "pspline", "cr"), "Write a natural spline, as in ns(time, 3)."),
    **dict.fromkeys(("mean", "median", "sd"), "Write the number itself, or use scale(x)."),
}
_MAX_DEPTH = 50


def _match_values(values: Any, choices: list[Any]) -> Any:
    """Evaluate R's %in%. A number matches the level of a text column that has its label."""
    if np.asarray(values).dtype.kind in "OU":
        return np.isin(values, [format_level(choice) for choice in choices])
    return np.isin(np.real(values), np.array(choices, dtype=float))


def _compare_equal(left: Any, right: Any) -> Any:
    if np.ndim(left) and np.ndim(right):
        return np.equal(np.real(left), np.real(right))
    return _match_values(left, [right]) if np.ndim(left) else _match_values(right, [left])


def _convert_to_logical(values: Any) -> Any:
    """Return 0.0 for false, 1.0 for true, and NaN for R's NA."""
    return np.sign(np.abs(np.real(values)))


def _evaluate_comparison(operator: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """Return `operator(left, right)`, or NaN if an operand is NaN, as 0 / 0 is."""
    return np.where((left != left) | (right != right), np.nan, operator(left, right))


def _combine_logical(decisive_value: float, left: Any, right: Any) -> Any:
    """Evaluate & (`decisive_value` 0) or | (1). As in R, FALSE & NA is FALSE."""
    left, right = _convert_to_logical(left), _convert_to_logical(right)
    is_decided = (left == decisive_value) | (right == decisive_value)
    return np.where(is_decided, decisive_value, left * right)


def _select_branch(test: Any, yes: Any, no: Any) -> Any:
    test = _convert_to_logical(test)
    selected = np.where(test, yes, no)
    return selected + 0 * test if np.isnan(test).any() else selected


def _convert_booleans(values: Any) -> Any:
    """Return booleans as 0.0 and 1.0, on which arithmetic is R's."""
    array = np.asarray(values)
    return array.astype(float) if array.dtype.kind == "b" else array


_ONE_ARGUMENT: dict[str, Callable[..., Any]] = {
    "I": lambda x: x,
    "+": np.positive,
    "-": np.negative,
    "!": lambda x: 1 - _convert_to_logical(x),
    "as.numeric": lambda x: x + 0.0,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "sin": np.sin,
    "cos": np.cos,
    "abs": lambda x: np.where(np.real(x) < 0, -x, x),
}
_TWO_ARGUMENTS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "**": np.power,
    "==": partial(_evaluate_comparison, _compare_equal),
    "!=": partial(_evaluate_comparison, lambda x, y: ~_compare_equal(x, y)),
    "<": partial(_evaluate_comparison, np.less),
    "<=": partial(_evaluate_comparison, np.less_equal),
    ">": partial(_evaluate_comparison, np.greater),
    ">=": partial(_evaluate_comparison, np.greater_equal),
    "&": partial(_combine_logical, 0.0),
    "|": partial(_combine_logical, 1.0),
    "log": lambda x, base: np.log(x) / np.log(base),
    "pmax": np.maximum,
    "pmin": np.minimum,
}
_THREE_ARGUMENTS: dict[str, Callable[..., Any]] = {
    "ifelse": _select_branch,
    "pmax": lambda x, y, z: np.maximum(np.maximum(x, y), z),
    "pmin": lambda x, y, z: np.minimum(np.minimum(x, y), z),
}
_FUNCTIONS_BY_ARITY = {1: _ONE_ARGUMENT, 2: _TWO_ARGUMENTS, 3: _THREE_ARGUMENTS}


def get_column(columns: Columns, name: str) -> Any:
    """Return the column `name`, or raise `InputError` with the nearest name."""
    if name not in columns:
        raise InputError(f"There is no column '{name}'. {suggest_choice(name, columns)}")
    return columns[name]


def compile_node(node: Node, depth: int = 0) -> Evaluator:
    """Return a function that evaluates `node` on columns. Logical results are 0.0 or 1.0."""
    if depth > _MAX_DEPTH:
        raise InputError(f"A term is nested more than {_MAX_DEPTH} deep. Simplify it.")
    if isinstance(node, Constant):
        constant = node.value if isinstance(node.value, str) else np.float64(node.value)
        return lambda _: constant
    if isinstance(node, Name):
        name = node.name
        return lambda columns: _convert_booleans(get_column(columns, name))
    function, arguments = _resolve_call(node)
    operands = [compile_node(argument, depth + 1) for argument in arguments]

    def evaluate(columns: Columns) -> Any:
        values = [operand(columns) for operand in operands]
        try:
            with np.errstate(all="ignore"):  # designs refuse what is not finite
                return _convert_booleans(function(*values))
        except InputError:
            raise
        except TypeError, AttributeError, ValueError:
            raise InputError(f"'{format_node(node)}' mixes text and arithmetic.") from None

    return evaluate


def _resolve_call(call: Call) -> tuple[Callable[..., Any], tuple[Node, ...]]:
    """Return the function with its literal arguments bound, and its remaining arguments."""
    name, arguments = call.function, call.arguments
    if name == "cut":
        return _create_cut(call), arguments[:1]
    if name == "%in%":
        choices = read_literal(arguments[1])
        choices = choices if isinstance(choices, list) else [choices]
        return partial(_match_values, choices=choices), arguments[:1]
    if name == "log" and [keyword for keyword, _ in call.keywords] == ["base"]:
        return _resolve_call(Call(name, (*arguments, call.keywords[0][1])))
    if not call.keywords and name in _FUNCTIONS_BY_ARITY.get(len(arguments), ()):
        return _FUNCTIONS_BY_ARITY[len(arguments)][name], arguments

    text = format_node(call)
    if counts := [str(count) for count, table in _FUNCTIONS_BY_ARITY.items() if name in table]:
        raise InputError(
            f"In '{text}', {name}() takes {' or '.join(counts)} argument(s), without names. To "
            "compare two values, write ==."
        )
    if name in CODING_PARAMETERS:
        raise InputError(
            f"'{text}' is not allowed inside another function. Make {name}() the outermost "
            "function of the term, and write an interaction with ':'."
        )
    names = [key for table in _FUNCTIONS_BY_ARITY.values() for key in table if key[0].isalpha()]
    choices = ", ".join(dict.fromkeys([*names, "cut", *CODING_PARAMETERS]))
    hint = _FUNCTION_HINTS.get(name, f"Compute it as a column of the data, or use: {choices}.")
    raise InputError(f"'{text}' is not allowed in a formula. {hint}")


def read_arguments(call: Call, parameters: tuple[str, ...]) -> dict[str, Any]:
    """Return the literal arguments that follow the first, by parameter name."""
    nodes = {_PARAMETER_ALIASES.get(name, name): value for name, value in call.keywords}
    positional = [name for name in parameters if name not in nodes]
    if not (0 < len(call.arguments) <= len(positional) + 1 and set(nodes) <= set(parameters)):
        allowed = f"a column and: {', '.join(parameters)}" if parameters else "only a column"
        raise InputError(f"In '{format_node(call)}', {call.function}() takes {allowed}.")
    nodes |= zip(positional, call.arguments[1:], strict=False)
    return {name: read_literal(value) for name, value in nodes.items()}


def read_literal(node: Node) -> Any:
    """Return the value of a constant, a vector such as c(1, 3) or 1:3, or a list(a=...)."""
    match node:
        case Constant(value):
            return value
        case Name("T" | "F" as name):
            return name == "T"
        case Call("-" | "+" as sign, [Constant(float(value))]):
            return -value if sign == "-" else value
        case Call("c" | "[" | "(", elements, []):
            return [read_literal(element) for element in elements]
        case Call("list", [], keywords):
            return {name: read_literal(value) for name, value in keywords}
        case Call(":", [Constant(float(first)), Constant(float(last))]) if (
            0 <= last - first <= limits.MAX_DESIGN_COLUMNS
        ):
            return [first + step for step in range(int(last - first) + 1)]
    raise InputError(
        f"'{format_node(node)}' must be written out as a value, such as 3, 'north' or c(1, 3)."
    )


def read_cut_breaks(call: Call) -> list[float]:
    """Return the sorted breaks of a call to cut()."""
    breaks = read_arguments(call, _CUT_PARAMETERS).get("breaks")
    is_numeric = isinstance(breaks, list) and all(isinstance(value, float) for value in breaks)
    if not (breaks and is_numeric and len(breaks) == len(set(breaks)) > 1):
        raise InputError(
            f"'{format_node(call)}' needs distinct breaks, as in cut(age, c(0, 12, 18, Inf))."
        )
    return sorted(breaks)


def _create_cut(call: Call) -> Callable[[Any], Column]:
    breaks, options = read_cut_breaks(call), read_arguments(call, _CUT_PARAMETERS)
    is_right_closed, includes_ends = options.get("right", True), options.get("include.lowest")
    intervals = list(pairwise(format_level(value).replace("inf", "Inf") for value in breaks))
    labels = options.get("labels", [])
    if "labels" not in options:
        for index, (low, high) in enumerate(intervals):
            closes_left = not is_right_closed or (includes_ends and index == 0)
            closes_right = is_right_closed or (includes_ends and index == len(intervals) - 1)
            opening, closing = "[" if closes_left else "(", "]" if closes_right else ")"
            labels.append(f"{opening}{low},{high}{closing}")
    if not (isinstance(labels, list) and len({*map(format_level, labels)}) == len(intervals)):
        raise InputError(f"'{format_node(call)}' needs {len(intervals)} distinct labels.")
    labels = [format_level(label) for label in labels]
    levels = mark_level_order(np.array(labels, dtype=object), labels)

    def assign_intervals(values: Any) -> Column:
        real = np.real(values).astype(float, casting="safe")
        index = np.searchsorted(breaks, real, side="left" if is_right_closed else "right") - 1
        if includes_ends:
            index = index + ((real == breaks[0]) & (index < 0))
            index = index - ((real == breaks[-1]) & (index == len(labels)))
        if (outside := real[(index < 0) | (index >= len(labels))]).size:
            raise InputError(
                f"The value {outside[0]:g} is outside the intervals of '{format_node(call)}'. "
                "Extend the breaks to -Inf and Inf, or add include.lowest=TRUE."
            )
        return np.asarray(levels[index], dtype=levels.dtype)

    return assign_intervals
