"""Just enough of a language to write kernels in.

A kernel is a Python function that runs once, at compile time. Arithmetic on a `Value` appends an
instruction to its `Code`, so a Python loop unrolls and a loop over `Code.range` is a real one. No
instruction allows LLVM to reorder floating-point arithmetic: what is written is what is rounded.
"""

import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

_BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "half": 16, "float": 32, "ptr": 64}


@dataclass(frozen=True)
class Type:
    """A scalar type, or a vector such as `F32 * 8`."""

    element: str
    lanes: int = 1

    def __mul__(self, lanes: int) -> "Type":
        return Type(self.element, lanes)

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    @property
    def bits(self) -> int:
        return _BITS[self.element]

    @property
    def is_float(self) -> bool:
        return self.element in ("half", "float")


BOOL, I8, I16, I32, I64, F16, F32, POINTER = map(Type, _BITS)
VOID = Type("void")

Operand: TypeAlias = "Value | float"


def _arithmetic(integer: str, real: str = "") -> Callable[["Value", Operand], "Value"]:
    def apply(a: "Value", b: Operand) -> "Value":
        a, b = a.code.match(a, b)
        if a.type == POINTER:
            return a.code.emit(POINTER, f"getelementptr i8, {a}, {b}")
        return a.code.emit(a.type, f"{real if a.type.is_float else integer} {a}, {b.name}")

    return apply


def _comparison(relation: str) -> Callable[["Value", Operand], "Value"]:
    def apply(a: "Value", b: Operand) -> "Value":
        a, b = a.code.match(a, b)
        test = "fcmp o" if a.type.is_float else "icmp s"
        return a.code.emit(BOOL * a.type.lanes, f"{test}{relation} {a}, {b.name}")

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A value at run time. A scalar that meets a vector is repeated, and pointers count bytes.

    Integers are signed, but `>>` shifts in zeros.
    """

    code: "Code"
    type: Type
    name: str

    __add__, __sub__ = _arithmetic("add", "fadd"), _arithmetic("sub", "fsub")
    __mul__, __truediv__ = _arithmetic("mul", "fmul"), _arithmetic("", "fdiv")
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")  # of counts and indices
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __lshift__, __rshift__, shift_signed = map(_arithmetic, ("shl", "lshr", "ashr"))
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known at compile time; use `where` or `Code.when`")

    def where(self, chosen: "Value", otherwise: Operand) -> "Value":
        """Selects `chosen` in the lanes where this condition holds, and `otherwise` elsewhere."""
        a, b = self.code.match(chosen, otherwise)
        return self.code.emit(a.type, f"select {self}, {a}, {b}")

    def equals(self, other: Operand) -> "Value":
        """Compares integers lane by lane."""
        a, b = self.code.match(self, other)
        return self.code.emit(BOOL * a.type.lanes, f"icmp eq {a}, {b.name}")

    def at_least(self, bound: Operand) -> "Value":
        """Returns the greater. Like `at_most`, it keeps a NaN in `self` but not in `bound`."""
        a, b = self.code.match(self, bound)
        return (a < b).where(b, a)

    def at_most(self, bound: Operand) -> "Value":
        a, b = self.code.match(self, bound)
        return (a > b).where(b, a)

    def fma(self, factor: Operand, addend: Operand) -> "Value":
        """`self * factor + addend`, rounded once if the instruction set can."""
        a, b, c = self.code.match(self, factor, addend)
        suffix = f"v{a.type.lanes}f32" if a.type.lanes > 1 else "f32"
        return self.code.call(f"llvm.fmuladd.{suffix}", a.type, a, b, c)

    def to(self, element: Type) -> "Value":
        """Converts to another element type. For floats to integers, use maths.nearest."""
        wider = element.bits > self.type.bits
        if self.type.is_float:
            cast = "fpext" if wider else "fptrunc"
        elif element.is_float:
            cast = "sitofp"
        else:
            cast = "sext" if wider else "trunc"
        result = element * self.type.lanes
        return self.code.emit(result, f"{cast} {self} to {result}")

    def view(self, element: Type) -> "Value":
        """Reinterprets the bits as elements of another type."""
        result = element * (self.type.bits * self.type.lanes // element.bits)
        return self.code.emit(result, f"bitcast {self} to {result}")

    def lane(self, index: Operand) -> "Value":
        return self.code.emit(self.type * 1, f"extractelement {self}, {self.code.value(index)}")

    def pick(self, lanes: Iterable[int]) -> "Value":
        """Returns a vector of the given lanes."""
        order = self.code.vector(I32, lanes)
        result = self.type * order.type.lanes
        return self.code.emit(result, f"shufflevector {self}, {self.type} poison, {order}")

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Combine all lanes, of which there are a power of two, half with half."""
        half = self.type.lanes // 2
        if not half:
            return self
        if half == 1:
            return combine(self.lane(0), self.lane(1))
        return combine(self.pick(range(half)), self.pick(range(half, 2 * half))).fold(combine)

    def sum(self) -> "Value":
        return self.fold(lambda a, b: a + b)

    def load(self, type: Type, index: Operand = 0) -> "Value":
        """Reads what this pointer points to, or what lies `index` elements further."""
        return self.code.emit(type, f"load {type}, {self + index * (type.bits // 8)}, align 1")

    def store(self, value: "Value", index: Operand = 0) -> None:
        self.code.emit(VOID, f"store {value}, {self + index * (value.type.bits // 8)}, align 1")

    def pin(self) -> None:
        """Have this computed before any later prefetch, which LLVM would otherwise move at will."""
        self.code.emit(VOID, f"store volatile {self}, {self.code.allocate(self.type, 1)}")

    def prefetch(self, level: int = 1) -> None:
        """Start to read this address into that level of the cache. It need not be valid."""
        read, locality, data = (self.code.value(flag, I32) for flag in (0, 4 - level, 1))
        self.code.call("llvm.prefetch.p0", VOID, self, read, locality, data)


class Variable:
    """A value that a loop may change."""

    def __init__(self, initial: Value) -> None:
        self._type = initial.type
        self._address = initial.code.allocate(initial.type, 1)
        self.set(initial)

    def get(self) -> Value:
        return self._address.load(self._type)

    def set(self, value: Value) -> None:
        self._address.store(value)


class Code:
    """The body of one function that returns nothing."""

    def __init__(self, *parameters: Type) -> None:
        self._numbers = itertools.count()
        self._declarations: dict[str, str] = {}
        self._tables: dict[str, str] = {}
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self.parameters = [self._new(type) for type in parameters]

    def module(self, name: str) -> str:
        header = f'define void @{name}({_join(self.parameters)}) nounwind "no-builtins" {{'
        body = [*self._allocations, *self._lines, "ret void"]
        return "\n".join([*self._declarations.values(), header, *body, "}"])

    def emit(self, type: Type, instruction: str) -> Value:
        result = self._new(type)
        self._lines.append(instruction if type == VOID else f"{result.name} = {instruction}")
        return result

    def call(self, function: str | Value, result: Type, *arguments: Value) -> Value:
        """Call an intrinsic by its name, or a function by its address."""
        if isinstance(function, Value):
            return self.emit(result, f"call {result} {function.name}({_join(arguments)})")
        types = _join(argument.type for argument in arguments)
        self._declarations[function] = f"declare {result} @{function}({types})"
        return self.emit(result, f"call {result} @{function}({_join(arguments)})")

    def allocate(self, type: Type, count: int) -> Value:
        """Returns the address of `count` values on the stack."""
        address = self._new(POINTER)
        self._allocations.append(f"{address.name} = alloca {type}, i32 {count}, align 64")
        return address

    def table(self, words: Sequence[int]) -> Value:
        """Returns the address of constant 32-bit words. Equal tables share one."""
        text = f"[{len(words)} x i32] [{_join(f'i32 {word}' for word in words)}]"
        name = self._tables.setdefault(text, f"@table{len(self._tables)}")
        self._declarations[name] = f"{name} = private constant {text}, align 64"
        return Value(self, POINTER, name)

    def value(self, operand: Operand, type: Type = I64) -> Value:
        """Makes a number a constant of `type`, or broadcasts a Value to the lanes of `type`."""
        if not isinstance(operand, Value):
            return self.vector(type, [operand] * type.lanes)
        if operand.type.lanes == type.lanes:
            return operand
        one = operand.type * type.lanes
        return self.emit(one, f"insertelement {one} poison, {operand}, i32 0").pick([0] * one.lanes)

    def vector(self, element: Type, numbers: Iterable[float]) -> Value:
        texts = [_real(n) if element.is_float else str(n) for n in numbers]
        lanes = _join(f"{element.element} {text}" for text in texts)
        return Value(self, element * len(texts), f"<{lanes}>" if len(texts) > 1 else texts[0])

    def match(self, first: Value, *others: Operand) -> list[Value]:
        """Brings the operands of one instruction to a common type and count of lanes."""
        lanes = max(v.type.lanes for v in (first, *others) if isinstance(v, Value))
        type = I64 if first.type == POINTER else first.type * lanes
        return [self.value(operand, type) for operand in (first, *others)]

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        inside, after = self._label(), self._label()
        self._lines += [f"br {condition}, label %{inside}, label %{after}", f"{inside}:"]
        yield
        self._lines += [f"br label %{after}", f"{after}:"]

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        top = self._label()
        self._lines += [f"br label %{top}", f"{top}:"]
        with self.when(condition()):
            yield
            self._lines += [f"br label %{top}", f"{self._label()}:"]

    def range(self, start: Operand, end: Operand, step: int = 1) -> Iterator[Value]:
        """Emits a loop. It yields the index once, and what the caller then writes is the body."""
        index = Variable(self.value(start))
        with self.repeat_while(lambda: index.get() < end):
            yield index.get()
            index.set(index.get() + step)

    def _new(self, type: Type) -> Value:
        return Value(self, type, f"%v{next(self._numbers)}")

    def _label(self) -> str:
        return f"block{next(self._numbers)}"


def _real(number: float) -> str:
    """LLVM spells a float as the bits of the double that equals it."""
    (rounded,) = struct.unpack("f", struct.pack("f", number))
    return "0x" + struct.pack(">d", rounded).hex().upper()


def _join(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
