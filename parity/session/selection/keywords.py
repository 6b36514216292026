"""`-k`: words joined by `and`, `or`, `not` and brackets, as pytest's are."""

import ast
import re
from collections.abc import Callable

_TOKEN = re.compile(r"[\w:+\-.\[\]\\/]+|\S")
_OPERATORS = ("and", "or", "not", "(", ")")


def matcher(text: str) -> Callable[[str], bool]:
    """Whether a name has the words, in any case. Raises `ValueError` if it is no expression."""
    tokens = _TOKEN.findall(text)
    if odd := [t for t in tokens if t not in _OPERATORS and not re.match(r"[\w:+\-.\[\]\\/]", t)]:
        raise ValueError(f"{odd[0]!r} can't stand in one")
    python = " ".join(t if t in _OPERATORS else f"w{n}" for n, t in enumerate(tokens))
    try:
        tree = ast.parse(python, mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError("its words must be joined by and, or and not") from None
    if any(isinstance(node, ast.Call | ast.Tuple) for node in ast.walk(tree)):
        raise ValueError("its words must be joined by and, or and not")

    def holds(node: ast.expr, name: str) -> bool:
        if isinstance(node, ast.BoolOp):
            each = (holds(value, name) for value in node.values)
            return all(each) if isinstance(node.op, ast.And) else any(each)
        if isinstance(node, ast.UnaryOp):
            return not holds(node.operand, name)
        return tokens[int(ast.unparse(node)[1:])].lower() in name

    return lambda name: holds(tree, name.lower())
