"""Writes native functions with Python's operators, and compiles them with llvmlite.

No optimizer runs, which keeps a kernel's compilation to milliseconds: what is written, vectors and unrolling
included, is what is emitted. Addresses are plain 64-bit integers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
VOID = ir.VoidType()


class Cpu(NamedTuple):
    triple: str
    name: str = ""
    features: str = ""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def converts_f16(self) -> bool:
        """Whether it has instructions for f16. Without them LLVM would call a library that may not be loaded."""
        return "+f16c" in self.features.split(",") or self.triple.startswith(("aarch64", "arm64"))


@cache
def this_cpu() -> Cpu:
    try:
        return Cpu(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # the system does not tell its features
        return Cpu(llvm.get_process_triple())


def vector(element: Any, lanes: int) -> Any:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _operator(for_integers: str, for_floats: str = "") -> Callable[[Value, Value | float], Value]:
    def apply(self: Value, other: Value | float) -> Value:
        emit = getattr(self.code.builder, for_integers if isinstance(self.element, ir.IntType) else for_floats)
        return Value(self.code, emit(self.raw, self.like(other).raw))

    return apply


def _comparison(sign: str) -> Callable[[Value, Value | float], Value]:
    def apply(self: Value, other: Value | float) -> Value:
        return Value(self.code, self.code.builder.icmp_signed(sign, self.raw, self.like(other).raw))

    return apply


class Value:
    """A scalar or a vector. Integers compare as signed and shift and divide as unsigned."""

    def __init__(self, code: Code, raw: Any) -> None:
        self.code, self.raw = code, raw
        self.lanes: int = raw.type.count if isinstance(raw.type, ir.VectorType) else 1
        self.element = raw.type.element if self.lanes > 1 else raw.type

    __add__, __sub__, __mul__ = _operator("add", "fadd"), _operator("sub", "fsub"), _operator("mul", "fmul")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __truediv__ = _operator("", "fdiv")
    __lshift__, __rshift__, __floordiv__ = _operator("shl"), _operator("lshr"), _operator("udiv")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def like(self, other: Value | float) -> Value:
        """A number as a constant of this type, or a value as it is."""
        return other if isinstance(other, Value) else self.code.constant(self.element, [other] * self.lanes)

    def to(self, instruction: str, element: Any) -> Value:
        """Converts each lane with an LLVM instruction, such as `zext` or `bitcast`."""
        return Value(self.code, getattr(self.code.builder, instruction)(self.raw, vector(element, self.lanes)))

    def where(self, condition: Value, other: Value | float) -> Value:
        """`other` where the condition holds, and this value elsewhere."""
        return Value(self.code, self.code.builder.select(condition.raw, self.like(other).raw, self.raw))

    def at_most(self, limit: Value | int) -> Value:
        return self.where(self > limit, limit)

    def at_least(self, limit: Value | int) -> Value:
        return self.where(self < limit, limit)

    def plus_product(self, one: Value, other: Value) -> Value:
        """`self + one * other` of f64, rounded once."""
        name = "llvm.fma." + (f"v{self.lanes}f64" if self.lanes > 1 else "f64")
        module, signature = self.code.module, ir.FunctionType(self.raw.type, [self.raw.type] * 3)
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(self.code, self.code.builder.call(function, [one.raw, other.raw, self.raw]))

    def is_nan(self) -> Value:
        return Value(self.code, self.code.builder.fcmp_unordered("uno", self.raw, self.raw))

    def ones(self) -> Value:
        """How many bits are set."""
        return Value(self.code, self.code.builder.ctpop(self.raw))

    def lowest_one(self) -> Value:
        """The number of the lowest bit that is set. One must be."""
        return Value(self.code, self.code.builder.cttz(self.raw, ir.IntType(1)(1)))

    def as_bits(self) -> Value:
        """A vector of conditions as one integer, with lane 0 in its lowest bit."""
        return Value(self.code, self.code.builder.bitcast(self.raw, ir.IntType(self.lanes)))

    def as_halves(self) -> Value:
        """A vector of bytes that are below 16, as one of half as many bytes. Lane 0 is the low half of the first."""
        pairs = Value(self.code, self.code.builder.bitcast(self.raw, vector(I16, self.lanes // 2)))
        return (pairs | pairs >> 4).to("trunc", I8)

    def from_halves(self) -> Value:
        """The inverse of `as_halves`."""
        pairs = self.to("zext", I16)
        return Value(
            self.code, self.code.builder.bitcast(((pairs | pairs << 4) & 0x0F0F).raw, vector(I8, 2 * self.lanes))
        )

    def lane(self, index: int) -> Value:
        return self if self.lanes == 1 else Value(self.code, self.code.builder.extract_element(self.raw, I32(index)))

    def shuffled(self, other: Value, picks: Sequence[int]) -> Value:
        """The chosen lanes of this vector followed by `other`."""
        mask = self.code.constant(I32, picks)
        return Value(self.code, self.code.builder.shuffle_vector(self.raw, other.raw, mask.raw))

    def spread(self, lanes: int) -> Value:
        """A scalar in every lane."""
        if lanes == 1:
            return self
        pair = self.code.pack([self, self])
        return pair.shuffled(pair, [0] * lanes)

    def load(self, element: Any = I64, lanes: int = 1) -> Value:
        """What is at this address, which need not be aligned."""
        return Value(self.code, self.code.builder.load(self._pointer(vector(element, lanes)), align=1))

    def store(self, value: Value) -> None:
        self.code.builder.store(value.raw, self._pointer(value.raw.type), align=1)

    def stream(self, value: Value, align: int) -> None:
        """Stores past the caches. `Code.fence` must follow before another thread looks."""
        store = self.code.builder.store(value.raw, self._pointer(value.raw.type), align=align)
        store.set_metadata("nontemporal", self.code.module.add_metadata([I32(1)]))

    def update(self, operation: str, value: Value) -> None:
        """Applies an operation such as `max` to the integer at this address, which other threads may update too."""
        self.code.builder.atomic_rmw(operation, self._pointer(value.raw.type), value.raw, "monotonic")

    def prefetch(self) -> None:
        """Asks for the cache line at this address, which need not be valid."""
        self.code.call("llvm.prefetch.p0i8", Value(self.code, self._pointer(I8)), *map(self.code.i32, (0, 3, 1)))

    def _pointer(self, pointee: Any) -> Any:
        return self.code.builder.inttoptr(self.raw, pointee.as_pointer())


class Loop:
    """The index and the other values that a loop carries: the current ones inside it, and the last ones after it."""

    def __init__(self, index: Value, *state: Value) -> None:
        self.index, self.state = index, state

    def advance(self, index: Value, *state: Value) -> None:
        self.index, self.state = index, state


class Code:
    """One function of 64-bit integers that returns nothing, while it is being written."""

    def __init__(self, cpu: Cpu, arguments: int) -> None:
        self.cpu = cpu
        self.module = ir.Module()
        self.module.triple = cpu.triple
        self.function = ir.Function(self.module, ir.FunctionType(VOID, [I64] * arguments), "entry")
        self.function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.arguments = [Value(self, argument) for argument in self.function.args]

    def constant(self, element: Any, lanes: Sequence[float]) -> Value:
        return Value(self, ir.Constant(vector(element, len(lanes)), list(lanes) if len(lanes) > 1 else lanes[0]))

    def i32(self, number: int) -> Value:
        return self.constant(I32, [number])

    def i64(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else self.constant(I64, [number])

    def pack(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        packed = ir.Constant(vector(scalars[0].element, len(scalars)), ir.Undefined)
        for index, scalar in enumerate(scalars):
            packed = self.builder.insert_element(packed, scalar.raw, I32(index))
        return Value(self, packed)

    def scratch(self, size: Value | int) -> Value:
        """The address of `size` bytes of stack, at the start of a cache line. Not to be called in a loop."""
        space = self.builder.alloca(I8, self.i64(size).raw)
        space.align = 64
        return Value(self, self.builder.ptrtoint(space, I64))

    def call(self, callee: Value | str, *arguments: Value) -> None:
        """Calls an address, an intrinsic, a function of the C library, or this function as `entry`."""
        signature = ir.FunctionType(VOID, [argument.raw.type for argument in arguments])
        if isinstance(callee, Value):
            function = self.builder.inttoptr(callee.raw, signature.as_pointer())
        else:
            function = self.module.globals.get(callee) or ir.Function(self.module, signature, callee)
        self.builder.call(function, [argument.raw for argument in arguments])

    def fence(self) -> None:
        """Orders the streamed stores before all later ones. Only x86 needs more for them than for other stores."""
        if self.cpu.is_x86:
            self.call("llvm.x86.sse.sfence")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    def leave(self) -> None:
        self.builder.ret_void()

    def range(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """`for index in code.range(...)` runs its body once, to write the body of a native loop."""
        with self.loop(start, stop) as loop:
            yield loop.index
            loop.advance(loop.index + step)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, *state: Value) -> Iterator[Loop]:
        """Repeats while the index is below `stop`. The body ends with `advance`, which gives the next values."""
        builder, first = self.builder, [self.i64(start), *state]
        before, inside, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch((first[0] < stop).raw, inside, after)
        builder.position_at_end(inside)
        current = [Value(self, builder.phi(value.raw.type)) for value in first]
        loop = Loop(*current)
        yield loop
        following, end = [loop.index, *loop.state], builder.block
        builder.cbranch((loop.index < stop).raw, inside, after)
        builder.position_at_end(after)
        final = [Value(self, builder.phi(value.raw.type)) for value in first]
        for phis in (current, final):
            for phi, on_entry, on_repeat in zip(phis, first, following, strict=True):
                phi.raw.add_incoming(on_entry.raw, before)
                phi.raw.add_incoming(on_repeat.raw, end)
        loop.advance(*final)

    def parsed(self) -> Any:
        if not self.builder.block.is_terminated:
            self.leave()
        module = llvm.parse_assembly(str(self.module))
        module.verify()
        return module


class Compiler:
    """Turns functions into machine code that lives as long as it does. It is not thread-safe."""

    def __init__(self, cpu: Cpu) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(cpu.triple)
        machine = target.create_target_machine(cpu.name, cpu.features, opt=2, jit=True)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._count = 0

    def compile(self, code: Code) -> int:
        """The function's address."""
        self._count += 1
        name = f"affinec_{self._count}"
        module = code.parsed()
        module.get_function("entry").name = name
        self._engine.add_module(module)
        self._engine.finalize_object()
        return int(self._engine.get_function_address(name))
