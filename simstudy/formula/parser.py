"""The expansion of a formula into terms, by the rules of R's terms.formula()."""

import re
from collections.abc import Iterable
from functools import lru_cache, reduce
from itertools import chain
from typing import NamedTuple

from simstudy.core import limits
from simstudy.core.errors import InputError
from simstudy.formula.expression import Expression
from simstudy.formula.syntax import (
    COMPARISONS,
    Call,
    Constant,
    Name,
    Node,
    format_node,
    iterate_nodes,
    parse_syntax,
)

type FormulaTerm = tuple[Expression, ...]
"""A product of factors. The empty product is the intercept."""

_MAX_TERM_COUNT = 100 * limits.MAX_DESIGN_COLUMNS


class ParsedFormula(NamedTuple):
    """The right-hand side of a formula."""

    terms: tuple[FormulaTerm, ...]
    """In order of degree, and then as written. An offset is a term, which no design accepts."""
    expressions: tuple[Expression, ...]
    """The factors of those terms, in order of first appearance."""


@lru_cache(maxsize=256)
def split_formula(formula: str) -> tuple[str, str]:
    """Return the response and the right-hand side of ``response ~ terms``."""
    response, tilde, terms = (part.strip() for part in formula.partition("~"))
    if not (response and tilde and terms):
        raise InputError(f"The marker formula '{formula}' must look like 'fev1 ~ time + age'.")
    return response.strip("`") if re.fullmatch("`[^`]+`", response) else response, terms


@lru_cache(maxsize=256)
def split_offset(terms: str) -> tuple[str, str]:
    """Return a right-hand side without its offsets, and their sum for `parse_response`.

    The sum is "" if there is no offset.
    """
    factors = parse_formula(terms).expressions
    offsets = [factor.node for factor in factors if factor.coding == "offset"]
    if not offsets:
        return terms, ""
    remaining = _remove_offsets(_parse_right_hand_side(terms))
    if remaining and any(map(_is_offset, iterate_nodes(remaining))):
        raise InputError(
            f"In '{terms}', add offset() as a term of its own, as in time + offset(log(exposure))."
        )
    total = reduce(lambda left, right: Call("+", (left, right)), offsets)
    return format_node(remaining) if remaining else "1", format_node(Call("I", (total,)))


def _is_offset(node: Node) -> bool:
    return isinstance(node, Call) and node.function == "offset"


def _remove_offsets(node: Node) -> Node | None:
    """Return `node` without the offsets that it adds, or None if nothing remains."""
    match node:
        case Call("+", [left, right]):
            operands = tuple(filter(None, map(_remove_offsets, (left, right))))
            return Call("+", operands) if len(operands) == 2 else next(iter(operands), None)
        case Call("-", [left, removed]):
            remaining = _remove_offsets(left)
            return Call("-", (remaining, removed) if remaining else (removed,))
    return None if _is_offset(node) else node


def _parse_right_hand_side(text: str) -> Node:
    return parse_syntax(text.strip().removeprefix("~").strip() or "1")


@lru_cache(maxsize=256)
def get_formula_variables(formula: str) -> tuple[str, ...]:
    """Return the columns that a formula, or a right-hand side, reads; the response's first."""
    response, _, terms = formula.rpartition("~")
    factors = [factor for term in parse_terms(terms) for factor in term]
    if response.strip():
        factors.insert(0, parse_response(split_formula(formula)[0]))
    return tuple(dict.fromkeys(name for factor in factors for name in factor.variables))


@lru_cache(maxsize=256)
def parse_response(text: str) -> Expression:
    """Parse a column, or a transformation of columns such as ``log(fev1)``."""
    if re.fullmatch(r"(log|log2|log10|log1p|sqrt|exp|I)\(.*\)", text):
        return Expression.parse(text)
    return Expression.from_column(text)


def parse_terms(text: str) -> tuple[FormulaTerm, ...]:
    """Return the terms of a right-hand side such as ``time*severe + age``."""
    return parse_formula(text).terms


@lru_cache(maxsize=256)
def parse_formula(text: str) -> ParsedFormula:
    """Expand a right-hand side. Raise `InputError`, with what to write, if it is not allowed."""
    expander = _TermExpander(text)
    try:
        terms = expander.expand_node(_parse_right_hand_side(text))
    except RecursionError:
        raise InputError(f"The formula '{text}' has too many terms. Shorten it.") from None
    used = set(chain(*terms))
    return ParsedFormula(
        ((),) * expander.has_intercept + tuple(sorted(terms, key=len)),
        tuple(expression for expression in expander.expressions if expression in used),
    )


class _TermExpander:
    def __init__(self, text: str) -> None:
        self.text = text.strip()
        self.has_intercept = True
        self.expressions: dict[Expression, None] = {}

    def expand_node(self, node: Node, is_removed: bool = False) -> list[FormulaTerm]:
        """Return the terms of `node`. A 0 or 1 sets `has_intercept` instead."""
        match node:
            case Constant(0 | 1 as value):
                self.has_intercept = bool(value) != is_removed
                return []
            case Call("+", operands):
                expanded = [self.expand_node(operand, is_removed) for operand in operands]
                return remove_duplicate_terms(chain(*expanded))
            case Call("-", [*operands, removed]):
                terms = self.expand_node(operands[0], is_removed) if operands else []
                return self._remove_terms(terms, self.expand_node(removed, not is_removed))
            case Call("**", [base, exponent]):
                return self._expand_power(node, base, exponent)
            case Call(":" | "*" | "/" | "%in%", _):
                return self._expand_product(node)
            case Call("|", _):
                raise InputError(
                    f"The formula '{self.text}' has a '|'. Give random effects separately, as "
                    "random='time', or put a logical 'or' inside I()."
                )
            case Name("."):
                raise InputError(
                    f"In '{self.text}', replace '.' with the covariates, as in time + age + sex."
                )
            case Constant():
                raise InputError(
                    f"In '{self.text}', put arithmetic inside I(), as in I(time / 12), and a "
                    "column's name in backquotes rather than quotes."
                )
            case Call(symbol) if symbol in (*COMPARISONS, "&", "!"):
                # R reads age > 18 + time as age > (18 + time), which is rarely what is meant.
                raise InputError(
                    f"In '{self.text}', put each condition inside I(), as in I(age > 18)."
                )
        expression = Expression.from_node(node)
        _check_text_comparisons(node)
        self.expressions[expression] = None
        return [(expression,)]

    def _remove_terms(
        self, terms: list[FormulaTerm], removed: list[FormulaTerm]
    ) -> list[FormulaTerm]:
        removed_sets = set(map(frozenset, removed))
        kept = [term for term in terms if frozenset(term) not in removed_sets]
        if removed and len(kept) == len(terms):
            raise InputError(
                f"In '{self.text}', '-' removes a term that is not in the formula. To subtract, "
                "put the arithmetic inside I(), as in I(time - start)."
            )
        return kept

    def _expand_power(self, node: Node, base: Node, exponent: Node) -> list[FormulaTerm]:
        terms = factors = self.expand_node(base)
        match exponent:
            case Constant(float(degree)) if len(factors) > 1 and degree.is_integer() and degree > 0:
                for _ in range(min(int(degree), len(factors)) - 1):
                    terms = self._multiply_terms(factors, terms)
                return terms
        raise self._create_power_error(format_node(node).replace("**", "^"))

    def _expand_product(self, call: Call) -> list[FormulaTerm]:
        left, right = (self.expand_node(operand) for operand in call.arguments)
        if not (left and right):
            raise InputError(f"In '{self.text}', put arithmetic inside I(), as in I(1 / time).")
        if left == right and len(left) == len(left[0]) == 1:
            raise self._create_power_error(f"{left[0][0].text}^2")
        match call.function:
            case ":":
                return self._multiply_terms(left, right)
            case "*":
                return remove_duplicate_terms([*left, *right, *self._multiply_terms(left, right)])
            case "/":
                return remove_duplicate_terms(
                    [*left, *self._multiply_terms([tuple(chain(*left))], right)]
                )
        return self._multiply_terms([tuple(chain(*right))], left)

    def _multiply_terms(
        self, left: list[FormulaTerm], right: list[FormulaTerm]
    ) -> list[FormulaTerm]:
        if len(left) * len(right) > _MAX_TERM_COUNT:
            raise InputError(f"'{self.text}' expands to too many terms. List them explicitly.")
        return remove_duplicate_terms([tuple(dict.fromkeys(a + b)) for a in left for b in right])

    def _create_power_error(self, power: str) -> InputError:
        return InputError(
            f"In '{self.text}', write I({power}) for a power. Outside I(), ^ and * cross terms, "
            "and a term crossed with itself is unchanged."
        )


def remove_duplicate_terms[T](terms: Iterable[tuple[T, ...]]) -> list[tuple[T, ...]]:
    """Keep the first of the terms that differ only in the order of their factors."""
    unique: dict[frozenset[T], tuple[T, ...]] = {}
    for term in terms:
        unique.setdefault(frozenset(term), term)
    return list(unique.values())


def _check_text_comparisons(root: Node) -> None:
    """Refuse stage >= 'mild', which would compare spellings and ignore the order of the levels."""
    for node in iterate_nodes(root):
        match node:
            case Call("<" | "<=" | ">" | ">=", [_, Constant(str())] | [Constant(str()), _]):
                raise InputError(
                    f"'{format_node(node)}' orders text. List the levels instead, as in "
                    "I(stage %in% c('moderate', 'severe'))."
                )
