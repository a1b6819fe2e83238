"""A Jinja sandbox that also bounds time and memory, since a model's template is a stranger's program.

A signal would reach only the main thread, and could not stop one huge operation. So every loop and call looks
at the clock, and every operation that can make a value larger is paid for out of a budget.
"""

import contextlib
import contextvars
import functools
import re
import time
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from typing import Any, TypeVar

import jinja2
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils
import jinja2.visitor
from jinja2 import nodes

from mimo_jax.errors import UserError

MAX_SOURCE = 1 << 18  # Characters. The longest real templates have a tenth of that.
SECONDS = 2.0  # Of the thread's own CPU time, so that a busy machine refuses nothing.
CHARACTERS = 1 << 22
_UNTIMED = 0.05  # Seconds. Reading the thread's clock would slow the many renderings that take less.
_SECONDS_PER_CHARACTER = 5e-6  # Of the input.
_COPIES = 64  # A template may make this many copies of its input, and one more for each message.
_OUTPUT_COPIES = 16
_ITEM = 8  # What a value costs beside its characters.
_MAX_BITS = 4096
_TOO_MUCH = f"makes more than {CHARACTERS:,} characters beyond what the chat needs"

_Result = TypeVar("_Result")
_CONTAINERS = (list, tuple, set, dict, MappingView)
_DICT_ATTRIBUTES = frozenset(dir(dict))
# The cost of these filters and methods is in proportion to their subject, whatever their arguments.
_LINEAR = frozenset(
    {"count", "d", "default", "dictsort", "endswith", "find", "first", "index", "items", "last", "length"}
    | {"map", "partition", "reject", "rejectattr", "select", "selectattr", "split", "startswith", "tojson"}
)
_PADDING = frozenset({"batch", "center", "expandtabs", "ljust", "rjust", "slice", "to_bytes", "zfill"})
_QUADRATIC = frozenset({"pprint", "striptags", "urlize", "wordwrap"})


class TemplateOverrun(UserError):
    """A template takes too much time or memory."""


class _Meter:
    """One rendering's budget. Most need so little that their input is never measured."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._variables, self._next_look = variables, time.monotonic() + _UNTIMED
        self._began: float | None = None
        self._left, self._measured = CHARACTERS, False
        self._weights: dict[int, tuple[Any, int]] = {}  # The value is held, so that its id stays its own.

    @functools.cached_property
    def input_size(self) -> int:
        return self.weigh(self._variables)

    def tick(self) -> None:
        if time.monotonic() > self._next_look:
            self._began = self._began or time.thread_time()
            allowed = SECONDS + self.input_size * _SECONDS_PER_CHARACTER
            if (left := allowed - (time.thread_time() - self._began)) < 0:
                raise TemplateOverrun(f"runs for more than {allowed:.0f} seconds")
            self._next_look = time.monotonic() + left

    def require(self, size: int) -> None:
        if size > self._left and not self._measured:
            self._left += self.input_size * (_COPIES + len(self._variables.get("messages", ())))
            self._measured = True
        if size > self._left:
            raise TemplateOverrun(_TOO_MUCH)

    def spend(self, size: int) -> None:
        if size > self._left:
            self.require(size)
        self._left -= size

    def weigh(self, value: Any) -> int:
        """Estimates the length of the value as text. A part that it holds twice counts twice."""
        if isinstance(value, str | bytes):
            return len(value)
        if isinstance(value, int):
            if value.bit_length() > _MAX_BITS:
                raise TemplateOverrun(f"makes a number of more than {_MAX_BITS} bits")
            return value.bit_length() // 3
        if isinstance(value, range):
            return _ITEM * len(value)
        if not isinstance(value, _CONTAINERS):
            return 0
        if id(value) not in self._weights:
            parts: Any = [*value, *value.values()] if isinstance(value, dict) else value
            self.note(value, _ITEM * len(parts) + sum(map(self.weigh, parts)))
        return self._weights[id(value)][1]

    def note(self, value: Any, weight: int) -> None:
        self._weights[id(value)] = value, weight


_METER = contextvars.ContextVar[_Meter]("meter")  # Of the rendering that this thread is doing.


def _metered(meter: _Meter, work: Callable[..., _Result], argument: Any) -> _Result:
    context = contextvars.Context()
    context.run(_METER.set, meter)
    return context.run(work, argument)


def _paid(value: Any) -> Any:
    meter = _METER.get()
    meter.tick()
    meter.spend(len(value) if type(value) is str else meter.weigh(value))
    return value


def _printed(value: Any) -> Any:
    return value if type(value) is str else _paid(value)


def _ticked(value: Any) -> Any:
    _METER.get().tick()
    return value


def concatenated(pieces: Iterable[str]) -> str:
    """Joins the pieces, raising `TemplateOverrun` as soon as they exceed the budget."""
    kept, size, meter = [], 0, _METER.get()
    for piece in pieces:
        kept.append(piece)
        if (size := size + len(piece) + 1) > CHARACTERS:
            meter.require(size)
    meter.spend(size)
    return "".join(kept)


def _joined(values: Sequence[Any]) -> str:
    return concatenated(value if type(value) is str else str(_paid(value)) for value in values)


def _cost(name: str, subject: Any, arguments: Sequence[Any]) -> int:
    """An upper bound on the size of this filter's or method's result, or on the steps that it takes."""
    weigh = _METER.get().weigh
    size, given = weigh(subject), sum(map(weigh, arguments))
    numbers = sum(abs(x) for x in arguments if isinstance(x, int))
    if name in ("format", "format_map"):
        text = f"{subject}"
        fields = text.count("%") + text.count("{")
        widths = text + (str(arguments) if re.search(r"\*|\{[^{}]*\{", text) else "")
        return size + fields * (given + max(map(int, re.findall(r"\d{1,20}", widths)), default=0))
    if name == "replace" and isinstance(subject, str) and arguments and isinstance(arguments[0], str):
        return size + subject.count(arguments[0]) * given
    if name == "indent":
        return size + (len(f"{subject}".splitlines()) + 1) * (given + numbers)
    if name == "join":
        return size + given + len(subject) * given
    if name == "round":
        return size + numbers * numbers
    if name in _QUADRATIC or (name == "sum" and any(isinstance(x, list | tuple) for x in arguments)):
        return size * (size // _COPIES + 1) * (1 + given)
    return (size + 1) * (1 + given + (numbers if name in _PADDING else 0))


def _limited(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    at = int(hasattr(function, "jinja_pass_arg"))  # Jinja gives some filters its own state first.

    @functools.wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        if name in _LINEAR:
            result = function(*args, **kwargs)
            if isinstance(result, types.GeneratorType):
                return map(_ticked, result)
            return _paid(result) if name == "tojson" else _ticked(result)
        if type(subject := args[at]) is not str and isinstance(subject, Iterator):
            subject = [*map(_paid, subject)]
            args = (*args[:at], subject, *args[at + 1 :])
        if len(args) > at + 1 or kwargs or name in _QUADRATIC or type(subject) is not str:
            old = [kwargs["old"]] if "old" in kwargs else []  # What `replace` looks for comes first.
            _METER.get().require(_cost(name, subject, [*args[at + 1 :], *old, *kwargs.values()]))
        return _paid(function(*args, **kwargs))

    return limited


def _add(left: Any, right: Any) -> Any:
    meter = _METER.get()
    if type(left) is str is type(right):
        meter.spend(len(left) + len(right))
        return left + right
    meter.spend(weight := meter.weigh(left) + meter.weigh(right))
    if isinstance(result := left + right, list):
        meter.note(result, weight)
    return result


class _Namespace(jinja2.utils.Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # It can change after it was weighed, so its contents are not printed.


class _Instrumented(jinja2.visitor.NodeTransformer):
    """Meters what Jinja compiles to plain Python, with no call of the sandbox."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        def through(name: str, value: nodes.Node) -> nodes.Filter:
            return nodes.Filter(value, name, [], [], None, None, lineno=node.lineno)

        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(through("_ticked", nodes.Const(None)), lineno=node.lineno))
            node.test = node.test and through("_ticked", node.test)
        elif isinstance(node, nodes.Concat):
            return through("_joined", nodes.List(node.nodes))
        elif isinstance(node, nodes.Add):
            return nodes.Filter(node.left, "_add", [node.right], [], None, None, lineno=node.lineno)
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return through("_sliced", node)
        elif isinstance(node, nodes.List | nodes.Dict | nodes.Tuple):
            is_literal = all(isinstance(x, nodes.Const | nodes.Pair) for x in node.find_all(nodes.Node))
            if not is_literal and getattr(node, "ctx", "load") == "load":
                return through("_paid", node)
        return node


def _sliced(value: Any) -> Any:
    _METER.get().spend(len(value) * (1 if isinstance(value, str) else _ITEM))
    return value


class LimitedEnvironment(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Its templates come from `load`, and run in `render` below. Both raise `TemplateOverrun`."""

    intercepted_binops = frozenset({"*", "**", "%"})
    concat = staticmethod(concatenated)  # type: ignore[assignment]

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(finalize=_printed, optimized=False, **options)
        self.filters = {name: _limited(name, own) for name, own in {**self.filters, **filters}.items()}
        self.filters |= {own.__name__: own for own in (_add, _joined, _paid, _sliced, _ticked)}
        self.globals["namespace"] = _Namespace
        del self.globals["lipsum"]

    def load(self, source: str) -> jinja2.Template:
        if len(source) > MAX_SOURCE:
            raise TemplateOverrun(f"has more than {MAX_SOURCE:,} characters")
        tree = _Instrumented().visit(self.parse(source)).set_environment(self)
        template = _metered(_Meter({}), self.from_string, tree)  # Jinja works out constants as it compiles.
        template.globals = dict(template.globals)  # Each rendering copies them, which is slow for a ChainMap.
        return template

    def getattr(self, obj: Any, attribute: str) -> Any:
        # `message.role` is most of a template's work. This short cut wins back the time that metering takes.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) in (_Namespace, jinja2.runtime.LoopContext) and not attribute.startswith("_"):
            with contextlib.suppress(AttributeError):
                return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call_test(self, *args: Any, **kwargs: Any) -> Any:
        """Checks the clock, since filters such as `select` call a test for each item."""
        return _ticked(super().call_test(*args, **kwargs))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        meter = _METER.get()
        if operator == "%" and isinstance(left, str | bytes):
            meter.require(_cost("format", left, [right]))
        elif operator == "**" and isinstance(left, int) and isinstance(right, int) and abs(left) > 1:
            meter.weigh(1 << min(max(right, 0) * (left.bit_length() - 1), _MAX_BITS))
        elif operator == "*":
            for many, times in ((left, right), (right, left)):
                if isinstance(many, Sequence) and isinstance(times, int):
                    meter.require(meter.weigh(many) * times)
        return _paid(self.binop_table[operator](left, right))

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        meter = _METER.get()
        meter.tick()
        is_macro = isinstance(function, jinja2.runtime.Macro)
        gathers = is_macro and (function.catch_varargs or function.catch_kwargs)
        if gathers or function is jinja2.utils.Cycler:
            _paid([args, kwargs])  # These make one value of their arguments.
        if is_macro:
            return super().call(context, function, *args, **kwargs)
        subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        name = function.__name__ if subject is not None else ""
        if type(subject) is dict and name in ("get", "items", "keys", "values"):
            return super().call(context, function, *args, **kwargs)
        if isinstance(subject, str | bytes | int) and name not in _LINEAR:
            own = [x for key, x in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
            if name == "join" and len(args) == 1:
                args = ([*map(_paid, args[0])],)
                meter.require(_cost(name, args[0], [subject]))
            else:
                meter.require(_cost(name, subject, [*args, *own]))
        result = super().call(context, function, *args, **kwargs)
        return result if isinstance(result, range) else _paid(result)


def render(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
    text = _metered(meter := _Meter(variables), template.render, variables)
    if len(text) > CHARACTERS and len(text) > CHARACTERS + _OUTPUT_COPIES * meter.input_size:
        raise TemplateOverrun(_TOO_MUCH)
    return text
