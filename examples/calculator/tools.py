"""A tool is a plain function. The model sees its name, annotations and docstring."""

import ast
import operator

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculate(expression: str) -> float:
    """Works out an arithmetic expression with + - * / and brackets."""
    return _value(ast.parse(expression.strip(), mode="eval").body)  # never `eval`: the model wrote this text


def _value(node: ast.expr) -> float:
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left), _value(right))
    raise ValueError("only numbers, brackets and + - * / are allowed")
