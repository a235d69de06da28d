"""R's expression syntax: text to a syntax tree and back. Users' text is never executed."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from simstudy.core import limits
from simstudy.core.errors import InputError


@dataclass(frozen=True)
class Name:
    """A column. `source` keeps its backquotes."""

    source: str

    @property
    def name(self) -> str:
        return self.source.strip("`")


@dataclass(frozen=True)
class Constant:
    """A number, text or logical value, with its canonical spelling."""

    value: float | str
    source: str


@dataclass(frozen=True)
class Call:
    """A function call. As in R, an operator is a function; so are the list brackets [ and (."""

    function: str
    arguments: tuple[Node, ...]
    keywords: tuple[tuple[str, Node], ...] = ()


type Node = Name | Constant | Call

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
BINARY_PRECEDENCE = {"|": 1, "&": 2, "+": 5, "-": 5, "*": 6, "/": 6, "%in%": 7, ":": 8, "**": 10}
BINARY_PRECEDENCE |= dict.fromkeys(COMPARISONS, 4)
_UNARY_PRECEDENCE = {"!": 3, "+": 9, "-": 9}
_CLOSING_BRACKETS = {"(": ")", "[": "]"}
_NAMED_CONSTANTS = {"TRUE": True, "FALSE": False, "True": True, "False": False, "Inf": float("inf")}
_OPERATOR_ALIASES = {"^": "**", "||": "|", "&&": "&"}
_TOKEN = re.compile(
    r"""(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?L?(?![\w.]))
    |(?:(?:splines|stats|base)::)?(?P<name>[\w.]+|`[^`]+`)
    |(?P<text>'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")
    |(?P<symbol>%\w*%|\*\*|[=!<>]=|\|\||&&|::|\S)""",
    re.VERBOSE,
)
_SYNTAX_HINTS = {
    "=": "Compare with ==, as in I(sex == 'f').",
    "and": "Write &, as in I(age > 18 & severe == 1).",
    "or": "Write |, as in I(age > 18 | severe == 1).",
    "{": "Put arithmetic inside I(), as in I(time^2).",
    "$": "Write the column's name alone.",
    "::": "Write the function's name without its package.",
    "~": "Only the marker formula has a left-hand side, and only one.",
    "%%": "Compute a remainder as a column of the data.",
}


def parse_syntax(text: str, precedence: Mapping[str, int] = BINARY_PRECEDENCE) -> Node:
    """Parse `text`, by default with R's precedence. Raise `InputError` if it is malformed."""
    remedy = "Use shorter names."
    limits.check_limit(limits.MAX_FORMULA_CHARACTERS, len(text), "characters in a formula", remedy)
    try:
        return _Parser(text, precedence).parse_to_end()
    except RecursionError:
        raise InputError(f"'{text}' is nested too deeply. Simplify it.") from None


def format_node(node: Node, min_precedence: int = 0) -> str:
    """Return the canonical text of `node`, from which parameters take their names."""
    if not isinstance(node, Call):
        return node.source
    match node.function, node.arguments:
        case symbol, [operand] if symbol in _UNARY_PRECEDENCE:
            precedence = _UNARY_PRECEDENCE[symbol]
            text = symbol + format_node(operand, precedence)
        case symbol, [left, right] if symbol in BINARY_PRECEDENCE:
            precedence = BINARY_PRECEDENCE[symbol]
            left_text = format_node(left, precedence + (symbol in ("**", *COMPARISONS)))
            right_text = format_node(right, precedence + (symbol != "**"))
            text = left_text + (symbol if symbol in ("**", ":") else f" {symbol} ") + right_text
        case function, arguments:
            parts = [format_node(argument) for argument in arguments]
            parts += [f"{name}={format_node(value)}" for name, value in node.keywords]
            if function == "(" and len(parts) == 1:
                return f"({parts[0]},)"
            opening = function if function in _CLOSING_BRACKETS else f"{function}("
            return opening + ", ".join(parts) + _CLOSING_BRACKETS[opening[-1]]
    return f"({text})" if precedence < min_precedence else text


def is_operator(node: Node) -> bool:
    """Return whether `node` applies an operator, as opposed to a named function."""
    return isinstance(node, Call) and node.function in (*BINARY_PRECEDENCE, *_UNARY_PRECEDENCE)


def iterate_nodes(node: Node) -> Iterator[Node]:
    """Yield `node` and its descendants, each after its arguments."""
    if isinstance(node, Call):
        for child in (*node.arguments, *(value for _, value in node.keywords)):
            yield from iterate_nodes(child)
    yield node


def list_variables(node: Node) -> tuple[str, ...]:
    """Return the columns that `node` reads, in order of appearance."""
    children = iterate_nodes(node)
    return tuple(dict.fromkeys(child.name for child in children if isinstance(child, Name)))


def split_name(name: str, separator: str = ":") -> list[str]:
    """Split a column's or parameter's name at each `separator` outside brackets."""
    parts, depth = [""], 0
    for character in name:
        depth += (character in "([") - (character in ")]")
        if character == separator and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts]


class _Parser:
    """A precedence-climbing parser over (kind, text) tokens."""

    def __init__(self, text: str, precedence: Mapping[str, int]) -> None:
        self.text, self.precedence = text, precedence
        matches = _TOKEN.finditer(text)
        tokens = [(str(match.lastgroup), match[str(match.lastgroup)]) for match in matches]
        self.tokens = [(kind, _OPERATOR_ALIASES.get(token, token)) for kind, token in tokens]
        self.tokens += [("end", "")] * 2
        self.index = 0

    def parse_to_end(self) -> Node:
        node = self._parse_expression()
        self._expect_token("")
        return node

    def _parse_expression(self, min_precedence: int = 1) -> Node:
        node = self._parse_operand()
        while (precedence := self.precedence.get(self._peek_token(), 0)) >= min_precedence:
            symbol = self._peek_token()
            self.index += 1
            node = Call(symbol, (node, self._parse_expression(precedence + (symbol != "**"))))
            if symbol in COMPARISONS and self._peek_token() in COMPARISONS:
                raise InputError(
                    f"'{self.text}' chains comparisons. Join them with &, as in I(x > 1 & x < 2)."
                )
        return node

    def _parse_operand(self) -> Node:
        kind, token = self.tokens[self.index]
        if kind in ("symbol", "end") and token not in (*_UNARY_PRECEDENCE, *_CLOSING_BRACKETS):
            raise self._create_error("a column, a number or a function")
        self.index += 1
        if token in _UNARY_PRECEDENCE:
            return Call(token, (self._parse_expression(_UNARY_PRECEDENCE[token]),))
        if token in _CLOSING_BRACKETS:
            call = self._parse_call(token, _CLOSING_BRACKETS[token])
            is_tuple = self.tokens[self.index - 2][1] == "," or len(call.arguments) != 1
            return call if token == "[" or is_tuple or call.keywords else call.arguments[0]
        if kind == "number":
            digits = token.removesuffix("L")
            return Constant(float(digits), digits if digits.isdecimal() else repr(float(digits)))
        if kind == "text":
            value = re.sub(r"""\\([\\'"])""", r"\1", token[1:-1])
            return Constant(value, repr(value))
        if token in _NAMED_CONSTANTS:
            return Constant(_NAMED_CONSTANTS[token], token)
        return self._parse_call(token, ")") if self._accept_token("(") else Name(token)

    def _parse_call(self, function: str, closing: str) -> Call:
        arguments, keywords = [], []
        while not self._accept_token(closing):
            kind, name = self.tokens[self.index]
            if kind == "name" and self.tokens[self.index + 1][1] == "=":
                self.index += 2
                keywords.append((name, self._parse_expression()))
            else:
                arguments.append(self._parse_expression())
            if not self._accept_token(","):
                self._expect_token(closing)
                break
        return Call(function, tuple(arguments), tuple(keywords))

    def _peek_token(self) -> str:
        return self.tokens[self.index][1]

    def _accept_token(self, token: str) -> bool:
        is_next = self._peek_token() == token
        self.index += is_next
        return is_next

    def _expect_token(self, token: str) -> None:
        if not self._accept_token(token):
            raise self._create_error(f"'{token}'" if token else "an operator such as +")

    def _create_error(self, expected: str) -> InputError:
        token = self._peek_token()
        location = f"before '{token}'" if token else "at its end"
        hint = _SYNTAX_HINTS.get(token, "Put a name that has spaces or symbols in backquotes.")
        return InputError(
            f"The formula '{self.text}' cannot be read: it needs {expected} {location}. {hint}"
        )
