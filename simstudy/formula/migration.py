"""The designs of saved fits of format 1, whose columns were implicit in their formulas."""

import re
from collections.abc import Mapping
from itertools import chain, product
from typing import Any

from simstudy.formula.parser import remove_duplicate_terms
from simstudy.formula.syntax import (
    BINARY_PRECEDENCE,
    Call,
    Constant,
    Node,
    format_node,
    parse_syntax,
)

type _Term = tuple[tuple[str, bool], ...]
"""The text of each factor, and whether it is a column."""

_BRACE_OUTSIDE_QUOTES = re.compile(r"""`[^`]*`|'[^']*'|"[^"]*"|[{}]""")
_BRACE_CALL = {"{": "_braces(", "}": ")"}
_PRECEDENCE = BINARY_PRECEDENCE | {"%in%": BINARY_PRECEDENCE["/"]}
_INTERCEPT = ("1", True)


def migrate_design(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a design of format 1 to the input of `Design.from_dict`, with the same columns.

    Format 1 expanded its formula with formulaic, coded logical values as numbers, and dropped a
    reference level only if the rest of the term was itself a term.

    Parameters
    ----------
    saved
        The keys `formula`, `intercept` and `factors`, as format 1 holds them.

    Returns
    -------
    dict
        The design with its columns listed.
    """
    text = saved["formula"].strip().removeprefix("~").strip() or "1"
    text = _BRACE_OUTSIDE_QUOTES.sub(lambda match: _BRACE_CALL.get(match[0], match[0]), text)
    expanded = _expand_terms(parse_syntax(f"1 + {text}", _PRECEDENCE))
    terms = sorted(([key for key in term if key != _INTERCEPT] for term in expanded), key=len)
    keys = list(dict.fromkeys(chain(*terms)))
    factors = [
        {"text": text, "is_column": is_column, "recurrence": None, "is_logical": False, **state}
        for (text, is_column), state in zip(keys, saved["factors"], strict=True)
    ]
    present = {frozenset(term) for term in terms}
    if not saved["intercept"]:
        present.add(frozenset())
    columns: list[list[list[int]]] = []
    for term in terms:
        choices = []
        for key in term:
            index, rest = keys.index(key), frozenset(term) - {key}
            levels, knots = factors[index]["levels"], factors[index]["knots"]
            spline_count = len(knots) + (1 if key[0].startswith("bs(") else -1)
            count = len(levels) or (spline_count if knots else 1)
            first = int(len(levels) > 1 and rest in present)
            if levels and not rest:
                present.add(rest)
            choices.append([[index, column] for column in range(first, count)])
        if term or saved["intercept"]:
            columns += map(list, product(*choices))
    return {"formula": saved["formula"], "factors": factors, "columns": columns}


def _expand_terms(node: Node) -> list[_Term]:
    """Expand `node` by formulaic's rules, whose order of terms and factors differs from R's."""
    match node:
        case Call("+" | "-" as symbol, [*first, last]):
            is_negative, operand = _extract_sign(last)
            left, right = _expand_terms(first[0]) if first else [], _expand_terms(operand)
            if is_negative == (symbol == "-"):
                return remove_duplicate_terms(left + right)
            return [term for term in left if set(term) not in map(set, right)]
        case Constant(0):
            return []
        case Call("**", [base, Constant(degree)]):
            return _multiply_terms(*[_expand_terms(base)] * int(degree))
        case Call(":" | "*" | "/" | "%in%" as symbol, operands):
            outer, inner = map(_expand_terms, operands[:: -1 if symbol == "%in%" else 1])
            is_nested = symbol in ("/", "%in%")
            interactions = _multiply_terms([tuple(chain(*outer))] if is_nested else outer, inner)
            main_effects = outer if is_nested else outer + inner if symbol == "*" else []
            return remove_duplicate_terms(main_effects + interactions)
        case Call(function, arguments):
            return [((format_node(arguments[0] if function == "_braces" else node), False),)]
    return [((node.source.strip("`"), True),)]


def _extract_sign(node: Node) -> tuple[bool, Node]:
    """Return whether `node` is negated, and the rest. In formulaic 0 is -1, and -a*b is -(a*b)."""
    match node:
        case Constant(0):
            return True, Constant(1.0, "1")
        case Call("+" | "-" as sign, [operand]):
            is_negative, operand = _extract_sign(operand)
            return is_negative != (sign == "-"), operand
        case Call(":" | "*" | "/" | "%in%" as symbol, [left, right]):
            is_negative, left = _extract_sign(left)
            return is_negative, Call(symbol, (left, right))
    return False, node


def _multiply_terms(*operands: list[_Term]) -> list[_Term]:
    """Return the distinct products of one term from each operand, in order of appearance."""
    products = (tuple(dict.fromkeys(chain(*terms))) for terms in product(*operands))
    return remove_duplicate_terms(products)
