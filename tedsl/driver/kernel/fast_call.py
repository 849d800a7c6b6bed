"""A kernel's checks for the usual call, compiled to a function that Python calls directly.

Looping over the signature in Python costs a hundred times a small NumPy call. This function takes
contiguous, separate NumPy arrays of any valid shapes, and Python's numbers. It declines anything
else with nothing written, and `arguments.py` then copies what it must or explains the error.
"""

import ctypes
import functools
import re
from collections import deque
from collections.abc import Callable, Collection, Sequence
from importlib import resources
from typing import Any, NoReturn

import numpy as np

from tedsl.backend.abi import INDEX_SLOT, TRAILER, aligned_array
from tedsl.backend.compile.compiler import Effort, compile_text
from tedsl.backend.emit.text import Code, Value, for_target
from tedsl.backend.run import threads
from tedsl.backend.run.jit import address_of, load_objects
from tedsl.backend.run.native import NativeMachine
from tedsl.driver.checks import Numbers, bad_pointers, i64, is_null, overlap_source, stack_array
from tedsl.driver.kernel.arguments import SPARE_FACTOR, SPARE_SLACK, out_of_bounds
from tedsl.driver.signature import Parameter, Signature
from tedsl.support.limits import THREADS
from tedsl.target import Target

# Takes a tuple of arguments and a workspace or None. Returns what the call would, or DECLINED.
FastCall = Callable[[tuple[Any, ...], Any], Any]
DECLINED = object()
# Errors that only mean that the call is not a usual one.
_HARMLESS = (BufferError, IndexError, MemoryError, OverflowError, TypeError, ValueError)
# From CPython's headers: the flags of a buffer, the fields of `%view`, and METH_FASTCALL.
_WRITABLE, _WITH_FORMAT, _STRIDED, _CONTIGUOUS = 0x1, 0x4, 0x18, 0x38
_DATA, _OBJECT, _BYTES, _RANK, _FORMAT, _SHAPE, _STRIDES = 0, 1, 2, 5, 6, 7, 8
_FASTCALL = 0x80
# A smaller output is not worth the microsecond that it takes to align it to a cache line.
_ALIGNED_OUTPUT_BYTES = 2**14
_NULL = Value("ptr", "null")


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )


def decline(arguments: tuple[Any, ...], workspace: Any) -> Any:
    return DECLINED


def make_fast_call(
    signature: Signature,
    machine: NativeMachine,
    spare: deque[np.ndarray],
    classes: Collection[type],
) -> FastCall:
    """`spare` holds the arena while no call has it. `classes` are the arrays' classes to accept."""
    if any(word.dtype.endswith("float16") for word in signature.words):
        return decline
    target, writer = Target("llvm"), _Writer(signature, machine, spare, classes)
    text = resources.files(__package__).joinpath("fast_call.ll").read_text()
    blanks = {"HARMLESS": writer.position(_HARMLESS), "DECLINED": writer.position(DECLINED)}
    for blank, number in {**blanks, "VIEWS": len(signature.parameters) + 1}.items():
        text = text.replace(blank, str(number))
    imports = {name: address_of(ctypes.pythonapi[name]) for name in re.findall(r"@(Py\w+)", text)}
    text = for_target("\n".join([text, overlap_source(), writer.source(target)]), target)
    code = compile_text(text, target, effort=Effort.LEAST).objects()
    addresses, library = load_objects(code, ["fast_call"], imports)
    definition = _MethodDefinition(b"fast_call", addresses["fast_call"], _FASTCALL, None)
    kinds = ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    new_function = ctypes.PYFUNCTYPE(*kinds)(("PyCFunction_NewEx", ctypes.pythonapi))
    # The function's `self` holds the objects that its code uses, and keeps that code alive.
    owned = (*writer.objects, definition, library, machine)
    return new_function(ctypes.addressof(definition), owned, None)


def _fail(signature: Signature, status: int, position: int) -> NoReturn:
    raise out_of_bounds(signature, status, position)


class _Writer:
    """Writes `@attempt`. There is a view for each parameter, and then one for the arena."""

    def __init__(
        self,
        signature: Signature,
        machine: NativeMachine,
        spare: deque[np.ndarray],
        classes: Collection[type],
    ) -> None:
        self._signature, self._machine, self._spare = signature, machine, spare
        self._classes, self._parameters = classes, signature.parameters
        self.objects: list[object] = []

    def position(self, thing: object) -> int:
        self.objects.append(thing)
        return len(self.objects) - 1

    def source(self, target: Target) -> str:
        code = self._code = Code(target)
        count = code.call(code.index, "PyTuple_Size", "ptr %arguments")
        everything = range(len(self._parameters))
        inputs = [at for at in everything if self._parameters[at].role != "output"]
        known = {each.word for each in self._parameters}
        known |= {each.word for each in self._signature.input_solutions}
        can_allocate = known >= set(range(len(self._signature.words)))
        for given in (everything, inputs)[: 1 + can_allocate]:
            this, other = code.fresh("this"), code.fresh("other")
            code.branch(code.test("icmp eq", count, self._word(len(given))), this, other)
            code.start(this)
            self._call(given)
            code.start(other)
        code.jump("decline")
        code.start("decline")
        code.do("ret ptr null")
        parameters = "ptr %objects, ptr %arguments, ptr %workspace, ptr %views"
        return f"define internal ptr @attempt({parameters}) #0 {code.text()}\n"

    def _call(self, given: Sequence[int]) -> None:
        code, signature, parameters = self._code, self._signature, self._parameters
        numbers = self._read_arguments(given)
        tensors = [at for at, each in enumerate(parameters) if each.role != "scalar"]
        sizes = {at: numbers.tensor_bytes(at) for at in tensors}
        count = self._threads()
        needed = numbers.workspace_bytes(count)
        self._require(code.test("icmp eq", numbers.bad, Value("i1", "false")))
        # The view of each tensor. An output that is not given may be its donor.
        views = {at: at for at in tensors}
        for at in (at for at in tensors if at not in given):
            if (donor := parameters[at].donor) is not None:
                views[at] = donor
            else:
                self._allocate(at, list(map(numbers.evaluate, parameters[at].shape)), sizes[at])
        spans = {at: (self._field(views[at], _DATA), sizes[at]) for at in tensors}
        *arena, is_spare = self._arena(needed)
        bad = bad_pointers(code, signature, spans, (arena[0], arena[1]))
        self._require(code.test("icmp eq", bad, Value("i1", "false")))
        trailer = dict.fromkeys(TRAILER, i64(0))
        trailer |= {"constants": i64(self._machine.constants), "workspace": arena[0]}
        trailer |= {"threads": count}
        words = [numbers.words[at] for at in range(len(signature.words))]
        self._run(
            [*(pointer for pointer, _ in spans.values()), *words, *trailer.values()], is_spare
        )
        outputs = [views[at] for at in tensors if at not in given]
        results = [self._kept(self._field(at, _OBJECT)) for at in outputs]
        results = results or [self._kept(self._object(None))]
        code.do(f"ret {results[0] if len(results) == 1 else self._tuple(results)}")

    def _read_arguments(self, given: Sequence[int]) -> Numbers:
        """Takes a view of each array and the value of each scalar, and solves for the sizes."""
        code, signature, parameters = self._code, self._signature, self._parameters
        numbers, shapes = Numbers(code, signature), {}
        donors = {each.donor for each in parameters}
        for place, at in enumerate(given):
            thing = code.call("ptr", "PyTuple_GetItem", "ptr %arguments", self._word(place))
            if parameters[at].role == "scalar":
                numbers.bind(parameters[at].word, self._scalar(thing, parameters[at]))
            else:
                shapes[at] = self._array(thing, at, parameters[at].role == "output" or at in donors)
        is_complete = len(given) == len(parameters)
        for each in signature.solutions if is_complete else signature.input_solutions:
            size = ["sub", shapes[each.position][each.dimension], each.rest]
            size = size if each.scale == 1 else ["floordiv", size, each.scale]
            numbers.bind(each.word, numbers.evaluate(size))
        for at, shape in shapes.items():
            for actual, rule in zip(shape, parameters[at].shape, strict=False):
                numbers.refuse(code.test("icmp ne", actual, numbers.evaluate(rule)))
        return numbers

    def _scalar(self, thing: Value, parameter: Parameter) -> Value:
        code, is_float = self._code, parameter.dtype.startswith("float")
        self._require_class(thing, [float, int] if is_float else [int, bool])
        if is_float:
            value = code.call("double", "PyFloat_AsDouble", thing)
            if parameter.dtype == "float32":
                value = code.convert("bitcast", code.convert("fptrunc", value, "float"), "i32")
            value = code.convert("bitcast" if value.type == "double" else "zext", value, "i64")
        else:
            value = code.call("i64", "PyLong_AsLongLong", thing)
            if parameter.dtype == "uint64":
                self._require(code.test("icmp sge", value, i64(0)))
        self._require(is_null(code, code.call("ptr", "PyErr_Occurred")))
        return value

    def _array(self, thing: Value, at: int, is_written: bool) -> list[Value]:
        """Returns its shape, and then any strides that the kernel takes."""
        code, parameter = self._code, self._parameters[at]
        self._require_class(thing, self._classes)
        letters = [each for each in "?bBhHiIlLqQefd" if np.dtype(each) == parameter.dtype]
        self._take_view(thing, at, is_written, has_format=bool(letters))
        if letters:
            # An array in another byte order, or not aligned, has a mark before its letter.
            text = code.value("i16", f"load i16, {self._field(at, _FORMAT)}, align 1")
            self._require_among(text, [Value("i16", str(ord(each))) for each in letters])
        else:
            # Python's buffers have no letter for bfloat16.
            dtype = code.call("ptr", "PyObject_GetAttr", thing, self._object("dtype"))
            code.do(f"call void @Py_DecRef({dtype})")
            self._require_among(dtype, [self._object(np.dtype(parameter.dtype))])
        self._require_among(
            self._field(at, _RANK, "i32"), [Value("i32", str(len(parameter.shape)))]
        )
        shape = self._field(at, _SHAPE)
        places = (
            code.offset(shape, code.index, self._word(x)) for x in range(len(parameter.shape))
        )
        extents = (code.value(code.index, f"load {code.index}, {each}") for each in places)
        found = [code.convert("sext", each, "i64") for each in extents]
        for dimension, rule in enumerate(parameter.strides):
            place = code.offset(self._field(at, _STRIDES), code.index, self._word(dimension))
            step = code.convert(
                "sext", code.value(code.index, f"load {code.index}, {place}"), "i64"
            )
            size = i64(np.dtype(parameter.dtype).itemsize)
            self._require_among(code.apply("srem", step, size), [i64(0)])
            found.append(code.apply("sdiv", step, size))
            if rule == 1:
                self._require_among(found[-1], [i64(1)])
        return found

    def _allocate(self, at: int, shape: Sequence[Value], size: Value) -> None:
        code = self._code
        is_small = code.test("icmp ult", size, self._word(_ALIGNED_OUTPUT_BYTES))
        function = code.select(is_small, self._object(np.empty), self._object(aligned_array))
        dtype = self._kept(self._object(np.dtype(self._parameters[at].dtype)))
        extents = self._tuple([code.call("ptr", "PyLong_FromLongLong", each) for each in shape])
        arguments = self._tuple([extents, dtype])
        self._require(code.call("i1", "view_of_result", function, arguments, self._view(at)))

    def _arena(self, needed: Value) -> tuple[Value, Value, Value]:
        """Its address and bytes, and whether it is the kernel's spare one."""
        code, at, workspace = self._code, len(self._parameters), Value("ptr", "%workspace")
        lent, own, borrow, ready = (code.fresh(each) for each in ("lent", "own", "borrow", "ready"))
        code.branch(code.test("icmp ne", workspace, self._object(None)), lent, own)
        code.start(lent)
        self._take_view(workspace, at, is_written=True)
        # One letter, which is not that of Python objects.
        text = code.value("i16", f"load i16, {self._field(at, _FORMAT)}, align 1")
        self._require(code.test("icmp ult", text, Value("i16", "256")))
        self._require(code.test("icmp ne", text, Value("i16", str(ord("O")))))
        given = self._field(at, _DATA), self._field(at, _BYTES, code.index), Value("i1", "false")
        ways = {code.jump(ready): given}
        code.start(own)
        ways[code.block] = _NULL, self._word(0), Value("i1", "false")
        code.branch(code.test("icmp eq", needed, self._word(0)), ready, borrow)
        code.start(borrow)
        take = self._object(self._spare.pop)
        self._require(code.call("i1", "view_of_result", take, _NULL, self._view(at)))
        size = self._field(at, _BYTES, code.index)
        beyond = code.apply("sub", size, self._word(SPARE_SLACK))
        self._require(
            code.test("icmp sle", code.apply("sdiv", beyond, self._word(SPARE_FACTOR)), needed)
        )
        borrowed = self._field(at, _DATA), size, Value("i1", "true")
        ways[code.jump(ready)] = borrowed
        code.start(ready)
        address, size, is_spare = (
            code.value(
                kind,
                f"phi {kind} " + ", ".join(f"[{x[k].name}, %{way}]" for way, x in ways.items()),
            )
            for k, kind in enumerate(("ptr", code.index, "i1"))
        )
        self._require(code.test("icmp uge", size, needed))
        return address, size, is_spare

    def _threads(self) -> Value:
        """The setting has been read by the checked calls that came before."""
        place = f"inttoptr ({self._word(ctypes.addressof(threads.setting))} to ptr)"
        most = Target(self._signature.target).num_cores or THREADS
        setting = self._code.value("i64", f"load i64, ptr {place}")
        return self._code.call("i64", "llvm.umin", setting, i64(most))

    def _run(self, values: Sequence[Value], is_spare: Value) -> None:
        code, signature = self._code, self._signature
        slots = stack_array(code, "i64", values)
        entry = code.convert("inttoptr", self._word(address_of(self._machine.entry)), "ptr")
        state = code.call("ptr", "PyEval_SaveThread")
        status = code.value("i32", f"call i32 {entry.name}({slots})")
        code.do(f"call void @PyEval_RestoreThread({state})")
        give_back, after, stray, fine = (code.fresh(x) for x in ("give", "after", "stray", "fine"))
        code.branch(is_spare, give_back, after)
        code.start(give_back)
        arena = self._kept(self._field(len(self._parameters), _OBJECT))
        self._invoke(self._spare.append, [arena])
        code.jump(after)
        code.start(after)
        # After any other failure the inputs are as they were, so the checked call can explain it.
        has_strayed = code.test("icmp sgt", status, Value("i32", str(signature.preconditions)))
        code.branch(has_strayed, stray, fine)
        code.start(stray)
        last = code.offset(slots, "i64", self._word(len(values) + INDEX_SLOT))
        facts = code.convert("zext", status, "i64"), code.value("i64", f"load i64, {last}")
        integers = [code.call("ptr", "PyLong_FromLongLong", each) for each in facts]
        self._invoke(functools.partial(_fail, signature), integers)
        code.jump("decline")
        code.start(fine)
        self._require_among(status, [Value("i32", "0")])

    def _invoke(self, function: Callable[..., object], items: Sequence[Value]) -> None:
        code, arguments = self._code, self._tuple(items)
        result = code.call("ptr", "PyObject_CallObject", self._object(function), arguments)
        for each in (result, arguments):
            code.do(f"call void @Py_DecRef({each})")

    def _take_view(self, thing: Value, at: int, is_written: bool, has_format: bool = True) -> None:
        is_view = at < len(self._parameters) and self._parameters[at].strides
        layout = _STRIDED if is_view else _CONTIGUOUS
        flags = f"i32 {layout | _WRITABLE * is_written | _WITH_FORMAT * has_format}"
        status = self._code.call("i32", "PyObject_GetBuffer", thing, self._view(at), flags)
        self._require_among(status, [Value("i32", "0")])

    def _require(self, condition: Value) -> None:
        passed = self._code.fresh("passed")
        self._code.branch(condition, passed, "decline")
        self._code.start(passed)

    def _require_among(self, value: Value, options: Sequence[Value]) -> None:
        tests = [self._code.test("icmp eq", value, each) for each in options]
        self._require(functools.reduce(functools.partial(self._code.apply, "or"), tests))

    def _require_class(self, thing: Value, classes: Collection[type]) -> None:
        kind = self._code.call("ptr", "PyObject_Type", thing)
        self._code.do(f"call void @Py_DecRef({kind})")
        self._require_among(kind, [self._object(each) for each in classes])

    def _word(self, number: int) -> Value:
        return Value(self._code.index, str(number))

    def _object(self, thing: object) -> Value:
        position = self._word(self.position(thing))
        return self._code.call("ptr", "PyTuple_GetItem", "ptr %objects", position)

    def _kept(self, thing: Value) -> Value:
        self._code.do(f"call void @Py_IncRef({thing})")
        return thing

    def _tuple(self, items: Sequence[Value]) -> Value:
        array = stack_array(self._code, "ptr", items)
        return self._code.call("ptr", "tuple", array, self._word(len(items)))

    def _view(self, at: int) -> Value:
        return self._code.offset(Value("ptr", "%views"), "%view", self._word(at))

    def _field(self, at: int, field: int, kind: str = "ptr") -> Value:
        place = self._code.value("ptr", f"getelementptr %view, ptr %views, i32 {at}, i32 {field}")
        return self._code.value(kind, f"load {kind}, {place}")
