"""A mypy plugin that infers each array argument of a NumPy call once.

mypy infers an argument again for every overload that it tries. NumPy's stubs have up to 80
overloads per function, operator and subscript, so one nested expression can take minutes. With this
plugin a nested array expression is checked as if it had been assigned to a local variable first.
"""

from collections.abc import Callable
from itertools import chain

from mypy import nodes
from mypy.checker import TypeChecker
from mypy.plugin import FunctionSigContext, MethodSigContext, Plugin
from mypy.types import AnyType, CallableType, Instance, Type, UnionType, get_proper_type

_HOOKED_PREFIXES = ("numpy.", "builtins.max", "builtins.min", "builtins.sum")
_COMPOUND_EXPRESSIONS = (
    nodes.CallExpr,
    nodes.ComparisonExpr,
    nodes.ConditionalExpr,
    nodes.GeneratorExpr,
    nodes.IndexExpr,
    nodes.ListComprehension,
    nodes.OpExpr,
    nodes.UnaryExpr,
)


class NumPyPlugin(Plugin):
    """Hooks into the signature of every NumPy function and method, and leaves it unchanged."""

    def __init__(self, options) -> None:
        super().__init__(options)
        self._narrowing_states: dict[nodes.Expression, object] = {}

    def get_function_signature_hook(self, fullname: str) -> Callable | None:
        return self._visit_call if fullname.startswith(_HOOKED_PREFIXES) else None

    get_method_signature_hook = get_function_signature_hook

    def _visit_call(self, context: FunctionSigContext | MethodSigContext) -> CallableType:
        for argument in chain.from_iterable(context.args):
            self._cache_type(argument, context.api)
        return context.default_signature

    def _cache_type(self, expression: nodes.Expression, checker: TypeChecker) -> None:
        # A loop body is checked repeatedly, with its variables narrowed differently each time.
        state = (checker.binder, checker.binder.version)
        if self._narrowing_states.get(expression) == state:
            return
        self._narrowing_states[expression] = state
        if isinstance(expression, nodes.ListExpr | nodes.TupleExpr):
            for item in expression.items:
                self._cache_type(item, checker)
        elif isinstance(expression, nodes.StarExpr):
            self._cache_type(expression.expr, checker)
        elif isinstance(expression, _COMPOUND_EXPRESSIONS):
            checker.expr_checker.type_overrides.pop(expression, None)
            with checker.msg.filter_errors() as errors:
                inferred_type = checker.get_expression_type(expression)
            # An expression with errors is not cached, so that mypy reports them as usual.
            is_valid = not errors.has_new_errors() and not checker.current_node_deferred
            if is_valid and _is_context_free(inferred_type):
                checker.expr_checker.type_overrides[expression] = inferred_type


def _is_context_free(value_type: Type) -> bool:
    """Return whether a type is complete without a parameter's type, unlike that of ``list()``."""
    match get_proper_type(value_type):
        case Instance() as instance:
            is_numpy = instance.type.fullname.startswith("numpy.")
            return is_numpy or all(map(_is_context_free, instance.args[:1]))
        case UnionType() as union:
            return all(map(_is_context_free, union.items))
        case other:
            return isinstance(other, AnyType)


def plugin(version: str) -> type[Plugin]:
    """Return the plugin class; mypy calls this by name."""
    return NumPyPlugin
