"""Emits expressions, each node once for as long as its value is still at hand."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from tedsl.backend.emit import arithmetic, shuffles, structures
from tedsl.backend.emit.text import Code, Value, identifier, vector_of
from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir.branches import shared_by_branches
from tedsl.ir.buffer import Buffer
from tedsl.ir.dtypes import HANDLE, INDEX
from tedsl.ir.expr import Expr
from tedsl.support.limits import BASIC_BLOCK_NODES


class Expressions:
    """`pointers` and `variables` hold what is in scope. `failure` gives a message its status."""

    def __init__(
        self,
        code: Code,
        pointers: dict[Buffer, Value],
        variables: Mapping[e.Var, Value],
        failure: Callable[[str], object],
    ) -> None:
        self.code, self.pointers, self._failure = code, pointers, failure
        self._values: dict[Expr, Value] = dict(variables.items())
        # These may become registers, which any access but a plain load or store would prevent.
        self.on_stack: set[Buffer] = set()
        self.written: set[Buffer] = set()
        # LLVM would take these out of the vector that checks them, which is slower than a load.
        self._afresh: set[Expr] = set()
        self._scopes: list[list[Expr]] = [[]]
        # The buffers that each node's value comes from, and the other way round.
        self._sources: dict[Expr, frozenset[Buffer]] = {}
        self._dependents: dict[Buffer, list[Expr]] = {}

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forgets, on leaving, the values computed in a block that does not always run."""
        self._scopes.append([])
        yield
        for node in self._scopes.pop():
            self._values.pop(node, None)

    def bind(self, node: Expr, value: Value) -> None:
        self._values[node] = value
        self._scopes[-1].append(node)
        for buffer in self._sources_of(node) if node.reads_memory else ():
            self._dependents.setdefault(buffer, []).append(node)

    def _sources_of(self, node: Expr) -> frozenset[Buffer]:
        if node not in self._sources:
            lazy = isinstance(node, e.IfThenElse | e.Load) and any(
                each.reads_memory and each not in self._sources for each in node.operands
            )
            below = e.postorder(node) if lazy else [node]
            found = {each.buffer for each in below if isinstance(each, e.Load)}
            self._sources[node] = frozenset(found).union(
                *(self._sources.get(each, ()) for each in node.operands)
            )
        return self._sources[node]

    def forget(self, buffer: Buffer | None = None) -> None:
        """Drops what was loaded from a buffer that may have changed, or from any."""
        for each in list(self._dependents) if buffer is None else [buffer]:
            for node in self._dependents.pop(each, ()):
                self._values.pop(node, None)

    def emit(self, root: Expr) -> Value:
        values, stack, length = self._values, [root], 0
        while stack:
            node = stack[-1]
            if node in values:
                stack.pop()
            elif isinstance(node, e.Shuffle) and not self._afresh >= (own := _lane_indices(node)):
                self._afresh |= own
            elif pending := [each for each in _needed_first(node) if each not in values]:
                stack += reversed(pending)
            else:
                result = self._node(node)
                if isinstance(node, e.External) and node.token is not None:
                    self.forget()
                self.bind(stack.pop(), result)
                length += 1
                if length > BASIC_BLOCK_NODES and isinstance(node, e.Binary | e.Call | e.Choice):
                    self.code.cut(result)
                    length = 0
        return values[root]

    def _node(self, node: Expr) -> Value:
        code, emit = self.code, self.emit
        match node:
            case e.Const(number):
                return code.constant(number, node.dtype)
            case e.Load():
                return self._load(node)
            case e.Binary() | e.Compare() | e.Call() if _is_on_halves(node):
                return self._on_halves(node)
            case e.Binary(_, a, b):
                return arithmetic.binary(code, node, emit(a), emit(b))
            case e.Call(_, operands):
                return arithmetic.call(code, node, [emit(each) for each in operands])
            case e.Broadcast(value, lanes):
                return shuffles.splat(code, emit(value), lanes)
            case e.Poly():
                return self._polynomial(node)
            case e.Compare(_, a, b):
                return arithmetic.compare(code, node, emit(a), emit(b))
            case e.Cast(dtype, value) if self._may_lose_sign(node):
                return arithmetic.fenced_extension(code, emit(value), dtype)
            case e.Cast(dtype, value):
                return arithmetic.cast(code, emit(value), value.dtype, dtype)
            case e.Select(condition, then, otherwise):
                return code.select(emit(condition), emit(then), emit(otherwise))
            case e.IfThenElse():
                return self._choice(node)
            case e.Shuffle(vectors, picks):
                pixels = structures.loaded_channel(code, node)
                if pixels is not None and pixels.buffer not in self.on_stack:
                    pointer = emit(e.Address(pixels.buffer, pixels.index.operands[0]))
                    return structures.load_channel(code, node, pointer)
                return shuffles.shuffle(
                    code, code.type(node.dtype.scalar), [emit(each) for each in vectors], picks
                )
            case e.Ramp(base, stride, lanes):
                steps = builder.concatenate([builder.const(at, base.dtype) for at in range(lanes)])
                scaled = builder.binary("mul", steps, builder.broadcast(stride, lanes))
                if isinstance(base, e.Cast) and isinstance(whole := base.value, e.Poly):
                    # Vectors that differ by a constant then share one broadcast.
                    base = builder.cast(base.dtype, index.sub(whole, whole.constant))
                    scaled = builder.binary(
                        "add", scaled, builder.const(whole.constant, node.dtype)
                    )
                return emit(builder.binary("add", scaled, builder.broadcast(base, lanes)))
            case e.Address(buffer, position):
                return self.address(buffer, position)
            case e.Checked():
                return self._checked(node)
            case e.External():
                return self._external(node)
        raise AssertionError(f"cannot emit the {type(node).__name__} `{node}`")

    def _may_lose_sign(self, node: e.Cast) -> bool:
        """Whether it widens signed bytes that this function may have computed."""
        lanes, source = node.dtype.lanes, node.value
        widens = source.dtype.scalar == "int8" and node.dtype.is_integer and node.dtype.bits > 8
        if not (widens and lanes % 2 == 0 and self.code.target.architecture.loses_byte_signs):
            return False
        parts = [source]
        for each in parts:
            if isinstance(each, e.Shuffle):
                parts += each.operands
            elif not isinstance(each, e.Load | e.Broadcast | e.Const):
                return True
        return any(isinstance(each, e.Load) and each.buffer in self.written for each in parts)

    def _polynomial(self, node: e.Poly) -> Value:
        """Sums from the outermost variable in, so that LLVM can hoist each partial sum."""
        code = self.code
        if node.constant:
            varying = self.emit(index.sub(node, node.constant))
            return code.apply("add nsw", varying, code.constant(node.constant, INDEX))
        total = None
        for atoms, factor in sorted(node.terms, key=lambda term: _innermost(term[0])):
            term = self.emit(atoms[0])
            for other in [
                *map(self.emit, atoms[1:]),
                *[code.constant(factor, INDEX)] * (factor != 1),
            ]:
                term = code.apply("mul nsw", term, other)
            total = term if total is None else code.apply("add nsw", total, term)
        assert total is not None
        return total

    def address(self, buffer: Buffer, position: Expr) -> Value:
        """Accesses that differ by a constant share one pointer, which keeps registers free."""
        code, element = self.code, self.code.type(buffer.dtype, in_memory=True)
        constant = position.constant if isinstance(position, e.Poly) else 0
        if not constant:
            return code.offset(self.pointers[buffer], element, self.emit(position))
        shared = self.emit(e.Address(buffer, index.sub(position, constant)))
        return code.offset(shared, element, code.constant(constant, INDEX))

    def _load(self, node: e.Load) -> Value:
        code, buffer, dtype = self.code, node.buffer, node.dtype
        position = node.index
        if isinstance(position, e.Ramp) and position.stride is not index.ONE:
            lanes = (e.Load(buffer, each, None) for each in lane_positions(position))
            return self.emit(builder.concatenate(list(lanes)))
        pointer = self.emit(e.Address(buffer, builder.first_of(position)))
        kind, alignment = code.type(dtype, in_memory=True), buffer.dtype.bytes
        if node.mask is None:
            marks = "volatile " * (node in self._afresh and buffer not in self.on_stack)
            value = code.value(kind, f"load {marks}{kind}, {pointer}, align {alignment}")
        else:
            operands = (
                f"ptr align {alignment} {pointer.name}",
                self.emit(node.mask),
                f"{kind} zeroinitializer",
            )
            value = code.call(kind, "llvm.masked.load", *operands)
            if code.target.can("mask_registers"):
                value = _kept_apart(code, value, buffer.dtype.bytes, dtype.lanes)
        return (
            code.test("icmp ne", value, Value(kind, "zeroinitializer"))
            if dtype.kind == "bool"
            else value
        )

    def _choice(self, node: e.IfThenElse) -> Value:
        code, condition = self.code, self.emit(node.condition)
        if node.condition.dtype.lanes > 1:
            return code.select(condition, self.emit(node.then), self.emit(node.otherwise))
        if node.otherwise is index.ZERO and any(
            isinstance(x, e.Checked) for x in node.then.operands
        ):
            # It finds the index to report. LLVM would otherwise do that ahead of the test.
            condition = code.call("i1", "llvm.expect", condition, "i1 false")
        labels = [code.fresh(name) for name in ("then", "else", "chosen")]
        code.branch(condition, *labels[:2])
        incoming = []
        for label, side in zip(labels, (node.then, node.otherwise), strict=False):
            code.start(label)
            with self.scope():
                value = self.emit(side)
            incoming.append(f"[{value.name}, %{code.jump(labels[2])}]")
        code.start(labels[2])
        return code.value(value.type, f"phi {value.type} {', '.join(incoming)}")

    def _checked(self, node: e.Checked) -> Value:
        """On failure the first thread to fail records its status and the index in `%fault`."""
        code, position = self.code, self.emit(node.index)
        inside = code.test("icmp ult", position, self.emit(index.maximum(node.extent, 0)))
        passed, failed = code.fresh("inside"), code.fresh("outside")
        code.branch(inside, passed, failed)
        code.start(failed)
        status = f"i32 {self._failure(node.message)}"
        offending = code.convert("sext", position, "i64")
        code.do(f"ret {code.call('i32', 'tedsl.fail', 'ptr %fault', status, offending)}")
        code.start(passed)
        return position

    def _external(self, node: e.External) -> Value:
        code = self.code
        operands = [*map(self._as_declared, node.args)]
        name = node.name if node.name.startswith("llvm.") else identifier(node.name)
        if node.dtype == HANDLE:
            code.do(f"call void @{name}({', '.join(map(str, operands))})")
            return Value("ptr", "null")
        return self._as_carried(code.call(code.real_type(node.dtype), name, *operands), node)

    def _as_declared(self, node: Expr) -> Value:
        return self.code.convert("bitcast", self.emit(node), self.code.real_type(node.dtype))

    def _as_carried(self, value: Value, node: Expr) -> Value:
        return self.code.convert("bitcast", value, self.code.type(node.dtype))

    def _on_halves(self, node: e.Binary | e.Compare | e.Call) -> Value:
        """An operation that the target has for float16."""
        code, operands = self.code, [*map(self._as_declared, node.operands)]
        if isinstance(node, e.Call):
            return self._as_carried(arithmetic.call(code, node, operands), node)
        if isinstance(node, e.Compare):
            return arithmetic.compare(code, node, *operands)
        return self._as_carried(arithmetic.binary(code, node, *operands), node)


FAIL = """
define internal i32 @tedsl.fail(ptr %fault, i32 %status, i64 %index) cold #0 {
entry:
  %claim = cmpxchg ptr %fault, i32 0, i32 %status monotonic monotonic
  %first = extractvalue {i32, i1} %claim, 1
  br i1 %first, label %record, label %done
record:
  %slot = getelementptr i64, ptr %fault, i32 1
  store i64 %index, ptr %slot
  ret i32 %status
done:
  %earlier = extractvalue {i32, i1} %claim, 0
  ret i32 %earlier
}
"""


def _is_on_halves(node: Expr) -> bool:
    return node.operands[0].dtype.is_half and getattr(node, "name", "") != "reinterpret"


def _needed_first(node: Expr) -> tuple[Expr, ...]:
    if isinstance(node, e.IfThenElse):
        return node.condition, *shared_by_branches(node)
    return () if isinstance(node, e.Load | e.Address) else node.operands


def _lane_indices(node: e.Shuffle) -> set[Expr]:
    """In a gather, the loads that give each lane its own position."""
    places = [each.index for each in node.vectors if isinstance(each, e.Load)]
    if len(places) < len(node.picks) or not places[0].reads_memory:
        return set()
    atoms = Counter(x for each in places for atoms in index.terms(each) for x in atoms)
    casts = (x for x, count in atoms.items() if count == 1 and isinstance(x, e.Cast))
    return {each.value for each in casts if isinstance(each.value, e.Load)}


def _innermost(atoms: tuple[Expr, ...]) -> int:
    return max(
        (each.serial for atom in atoms for each in atom.free if not each.is_parameter), default=-1
    )


def lane_positions(ramp: e.Ramp) -> list[Expr]:
    return [index.add(ramp.base, index.mul(ramp.stride, at)) for at in range(ramp.lanes)]


def _kept_apart(code: Code, loaded: Value, size: int, lanes: int) -> Value:
    """LLVM may fold a masked load into an instruction with the same mask, and then unfold it with
    none. A fence costs no instruction and prevents that, but takes only floats."""
    words, odd = divmod(size * lanes, 4)
    wide = code.convert("zext", loaded, vector_of("i32", lanes)) if odd else loaded
    floats = code.convert("bitcast", wide, vector_of("float", lanes if odd else words))
    fenced = code.call(floats.type, "llvm.arithmetic.fence", floats)
    return code.convert("trunc", code.convert("bitcast", fenced, wide.type), loaded.type)
