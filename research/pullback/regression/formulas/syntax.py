"""R's grammar of expressions, with the precedences of R's `?Syntax`.

The tree is made of Python's `ast` nodes, which is only a convenience: they can be matched and
printed, and are never compiled. `:` is `MatMult`, `%in%` is `In`, `||` is `Or`, `!x` is a call of
`!`, and `{x}` is a `Set`. A name keeps its backticks.
"""

import ast
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from pullback.errors import InputError, nearest

MAX_DEPTH = 50

QUOTED = r"""`[^`]*`|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_NUMBER = r"(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?L?(?![\w.])"
_PACKAGE = r"(?:(?:base|stats|splines|survival|mgcv|brms)::)?"  # It is passed over.
_TOKEN = re.compile(
    rf"{_PACKAGE}({QUOTED}|{_NUMBER}|[\w.]+|%(?:%|/%|in%|\*%)|\*\*|//|\|\||&&|[<>=!]=|\S)"
)

_NOT, _COMPARISON, _SIGN, _POWER = 3, 4, 9, 10
_BINARY: dict[str, tuple[int, ast.AST]] = {
    "|": (1, ast.BitOr()),
    "||": (1, ast.Or()),
    "&": (2, ast.BitAnd()),
    "==": (_COMPARISON, ast.Eq()),
    "!=": (_COMPARISON, ast.NotEq()),
    "<": (_COMPARISON, ast.Lt()),
    "<=": (_COMPARISON, ast.LtE()),
    ">": (_COMPARISON, ast.Gt()),
    ">=": (_COMPARISON, ast.GtE()),
    "+": (5, ast.Add()),
    "-": (5, ast.Sub()),
    "*": (6, ast.Mult()),
    "/": (6, ast.Div()),
    "%": (6, ast.Mod()),  # R lacks these two, so they have Python's precedence.
    "//": (6, ast.FloorDiv()),
    "%%": (7, ast.Mod()),
    "%/%": (7, ast.FloorDiv()),
    "%in%": (7, ast.In()),
    ":": (8, ast.MatMult()),
    "^": (_POWER, ast.Pow()),
    "**": (_POWER, ast.Pow()),
}
_CONSTANTS = {"True": True, "False": False, "None": None}
_R_SPELLINGS = {" @ ": ":", " in ": " %in% ", " or ": " || "}
_ADVICE = {
    "&&": "R's && takes single values; write &.",
    "=": "To compare, write ==.",
    "~": "A semicolon stands between two formulas, as in y ~ x; sigma ~ x.",
    "$": "Name the column alone.",
}


def read_formulas(text: str) -> tuple[list[tuple[ast.expr, ast.expr]], dict[str, ast.expr]]:
    """The two sides of each `left ~ terms`, and each `option = value`, between semicolons."""
    reader = _Reader(text)
    if reader.tokens[0] in ("~", "") or "~" not in reader.tokens or reader.tokens[-2] == "~":
        raise InputError(f"formula: {text!r} should read response ~ terms, as in y ~ x + (1 | g).")
    formulas: list[tuple[ast.expr, ast.expr]] = []
    options: dict[str, ast.expr] = {}
    while not reader.accept(""):
        left = reader.expression()
        if formulas and reader.accept("="):
            options[text_of(left)] = reader.expression()
        else:
            reader.expect("~")
            formulas.append((left, reader.expression()))
        if not reader.accept(";"):
            reader.expect("")
            break
    return formulas, options


def text_of(node: ast.expr) -> str:
    """One spelling for a tree however it was written. The summary's rows are named by it."""
    pattern = "|".join([QUOTED, *_R_SPELLINGS])
    return re.sub(pattern, lambda match: _R_SPELLINGS.get(match[0], match[0]), ast.unparse(node))


def name_of(node: ast.AST) -> str | None:
    """The name that `node` is, without backticks."""
    return node.id.strip("`") if isinstance(node, ast.Name) else None


def function_of(node: ast.AST) -> str | None:
    """The name of the function that `node` calls."""
    return name_of(node.func) if isinstance(node, ast.Call) else None


def arguments_of(call: ast.Call, names: Sequence[str]) -> dict[str, ast.expr]:
    """A call's arguments by name, matched as R does: keywords first, and then in order."""
    given = {str(keyword.arg): keyword.value for keyword in call.keywords}
    free = [name for name in names if name not in given]
    if given.keys() - set(names) or len(call.args) > len(free) or len(given) < len(call.keywords):
        raise InputError(
            f"formula: {text_of(call)} is not supported. {function_of(call)}() takes "
            f"{', '.join(names)}."
        )
    return given | dict(zip(free, call.args, strict=False))


def names_in(node: ast.expr) -> Iterator[str]:
    """The names in a tree, other than those of functions."""
    called = {call.func for call in ast.walk(node) if isinstance(call, ast.Call)}
    return filter(None, (name_of(part) for part in ast.walk(node) if part not in called))


def mark_builtins(trees: Iterable[ast.expr], words: Collection[str]) -> list[str]:
    """Marks these words as the language's own, and not as columns. It gives those that it met."""
    met = [n for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Name) and n.id in words]
    for node in met:
        vars(node)["builtin"] = True
    return sorted({node.id for node in met})


def is_builtin(node: ast.expr) -> bool:
    return "builtin" in vars(node)


def is_bracketed(node: ast.expr) -> bool:
    return "bracketed" in vars(node)


class _Reader:
    """Precedence climbing over the tokens, the last of which is empty."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.tokens = [*_TOKEN.findall(re.sub(r"\s", " ", text)), ""]
        self._at = self._depth = 0

    def expression(self, floor: int = 0) -> ast.expr:
        """The longest expression whose operators bind more tightly than `floor`."""
        left, compared = self._operand(), False
        while self._next in _BINARY and _BINARY[self._next][0] > floor:
            level, operator = _BINARY[self._take()]
            if compared and level == _COMPARISON:
                raise self._error("Join two comparisons with &, as in 0 < x & x < 1.")
            compared = level == _COMPARISON
            right = self.expression(level - 1 if level == _POWER else level)
            if isinstance(operator, ast.cmpop):
                left = ast.Compare(left, [operator], [right])
            elif isinstance(operator, ast.operator):
                left = ast.BinOp(left, operator, right)
            else:
                left = ast.BoolOp(ast.Or(), [left, right])
        return left

    def accept(self, token: str) -> bool:
        found = self._next == token
        self._at += found
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self._unexpected()

    @property
    def _next(self) -> str:
        return self.tokens[self._at]

    def _take(self) -> str:
        self._at += 1
        return self.tokens[self._at - 1]

    def _operand(self) -> ast.expr:
        token = self._next
        if not re.fullmatch(rf"{QUOTED}|{_NUMBER}|[\w.]+|[-+!([{{]", token) or token == "``":
            raise self._unexpected()
        self._take()
        if token in ("-", "+"):
            return ast.UnaryOp(ast.USub() if token == "-" else ast.UAdd(), self.expression(_SIGN))
        if token == "!":
            return ast.Call(ast.Name("!"), [self.expression(_NOT)], [])
        if token == "[":
            return ast.List(self._arguments("]", keywords=False)[0])
        if token in ("(", "{"):
            return self._bracket(token)
        if token[0] in "\"'" or re.fullmatch(_NUMBER, token):
            return self._literal(token)
        if token in _CONSTANTS:
            return ast.Constant(_CONSTANTS[token])
        if self._next != "(":
            return ast.Name(token)
        self._take()
        return ast.Call(ast.Name(token), *self._arguments(")"))

    def _literal(self, token: str) -> ast.expr:
        if token[0] not in "\"'":
            number = token.removesuffix("L").replace("_", "")
            return ast.Constant(int(number) if re.fullmatch(r"\d{1,99}", number) else float(number))
        try:
            return ast.Constant(ast.literal_eval(token))
        except (SyntaxError, ValueError):
            raise self._error(f"The text {token} is malformed.") from None

    def _bracket(self, opening: str) -> ast.expr:
        items, _ = self._arguments(")" if opening == "(" else "}", keywords=False)
        if opening == "{":
            return ast.Set(items)
        if len(items) != 1 or self.tokens[self._at - 2] == ",":
            return ast.Tuple(items)
        vars(items[0])["bracketed"] = True
        return items[0]

    def _arguments(
        self, closing: str, keywords: bool = True
    ) -> tuple[list[ast.expr], list[ast.keyword]]:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise InputError(f"formula: its brackets are nested more than {MAX_DEPTH} deep.")
        positional, named = [], []
        while self._next != closing:
            if keywords and self._next and self.tokens[self._at + 1] == "=":
                name, _ = self._take(), self._take()
                named.append(ast.keyword(name, self.expression()))
            else:
                positional.append(self.expression())
            if self._next != closing:
                self.expect(",")
        self._take()
        self._depth -= 1
        return positional, named

    def _unexpected(self) -> InputError:
        token = self._next
        if (self._depth and not token) or (not self._depth and token in (")", "]", "}")):
            return self._error("Its brackets do not match.")
        if not token:
            return self._error("It ends too soon.")
        place = f" after {self.tokens[self._at - 1]!r}" if self._at else ""
        advice = _ADVICE.get(token, "A name with spaces or symbols in it goes in backticks.")
        return self._error(f"There is an unexpected {token!r}{place}. {advice}")

    def _error(self, cause: str) -> InputError:
        return InputError(f"formula: cannot read {self._text[:200]!r}. {cause}")


# Real names in R, mgcv and brms that are spelt nearly like something else here.
_OTHER_MEANINGS = frozenset(
    {"acos", "asin", "atan", "cosh", "sinh", "sign", "logb", "max", "min", "dexp", "pexp", "pbs"}
    | {"lgamma", "dgamma", "igamma", "ggamma", "lnormal", "tnormal", "zpoisson", "gpoisson"}
    | {"bbinomial", "nbinomial", "inormal", "igaussian", "loglog"}
)


def respelling(name: str, valid: Iterable[str]) -> str:
    """`nearest` for a function, family or prior, where names that look alike are other models.

    It offers only what a slip of one letter could have turned into `name`.
    """
    if name.casefold() in _OTHER_MEANINGS:
        return ""
    return nearest(name, (own for own in valid if abs(len(own) - len(name)) <= 1), cutoff=0.8)
