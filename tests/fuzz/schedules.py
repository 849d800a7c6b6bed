"""Writes random scheduling calls. Every one is legal by the rules that the docs give.

Each call is run as it is written, so that the next can look at the loops that it left.
"""

import itertools

from tedsl import ScheduleError, te
from tedsl.compute.tensor import tensors_read
from tests.fuzz.programs import largest

_FACTORS = [2, 4, 3, 8, 1, 4, 5, 16, 7, 32]
_LAYOUTS = {
    1: ["[a // 4, a % 4]", "[a % 3, a // 3]", "[2 * a + 1]", "[(a + 1) // 2, (a + 1) % 2]"],
    2: ["[b, a]", "[b // 4, a, b % 4]", "[a // 2, b // 3, a % 2, b % 3]", "[a + b, b]", "[a, -b]"],
    3: ["[c, a, b]", "[a, b // 8, c, b % 8]", "[b, c // 2, a, c % 2]"],
}
_MAX_LOOPS = 8
_MAX_UNROLLED = 40


class Scheduler:
    def __init__(self, random, program, namespace, lines):
        self.random, self.program, self.namespace, self.lines = random, program, namespace, lines
        self.run(f"s = te.create_schedule([{', '.join(each + '.op' for each in program.outputs)}])")
        self.s = namespace["s"]
        self.ragged = set(program.ragged)
        self.tiles, self.places, self.unordered = {}, {}, set()
        self.inlined, self.laid_out, self.irregular = set(), set(), set()
        self.unrolled = 1

    def run(self, line):
        self.lines.append(line)
        exec(line, self.namespace)

    def chance(self, probability):
        return self.random.randrange(100) >= 100 * (1 - probability)

    def tensors(self):
        return {k: v for k, v in self.namespace.items() if isinstance(v, te.Tensor)}

    def stages(self):
        """The name of each computed stage's first output, producers first."""
        first = {v.op: k for k, v in self.tensors().items() if v.value_index == 0}
        computed = (each for each in self.s.stages if isinstance(each.op, te.ComputeOp))
        return [first[each.origin_op] for each in computed]

    def stage(self, name):
        return self.s[self.namespace[name]]

    def loops(self, name):
        return self.stage(name).leaf_iter_vars

    def loop(self, name, position):
        return f"loops({name})[{position}]"

    def readers(self, name):
        """The stages with loops that read this one, perhaps through inlined stages."""
        op, found = self.namespace[name].op, []
        for each in self.stages():
            if any(tensor.op is op for tensor in self.stage(each).op.input_tensors):
                found += self.readers(each) if each in self.inlined else [each]
        return found

    def is_argument(self, name):
        op = self.namespace[name].op
        return any(self.namespace[each].op is op for each in self.program.arguments)

    def touches_tile(self, name):
        """Whether an intrinsic addresses this stage's buffer, which must then be strided."""
        return name in self.tiles or any(each in self.tiles for each in self.readers(name))

    def restate(self, name):
        """One of the calls that give a stage another definition, if it applies."""
        op, others = self.stage(name).op, [each for each in self.stages() if each != name]
        if name in self.ragged or name in self.program.tileable or not op.axis:
            return
        shape = f"s[{name}].op.shape"
        axis = f"s[{name}].op.axis[{self.random.randrange(len(op.axis))}]"
        tests = [f"{axis} < 3", f"{axis} % 2 == 1", f"{axis} != s[{name}].op.axis[0]"]
        tests += ["n == 1", "n <= 5", "(m > 3) & (n == 7)"] * 2 * ("n" in self.namespace)
        alone = all(each not in self.program.tileable for each in self.readers(name))
        sources = [x for x in others if self.readers(x) == [name] and x not in self.ragged]
        sources = [each for each in sources if each not in self.program.tileable]
        calls = [
            f"s.specialize([{', '.join([*sources[:1], name])}], {self.random.choice(tests)})",
            f"s.reshape({name}, [math.prod({shape})])",
            f"s.reshape({name}, [1, *{shape}[1::-1], *{shape}[2:]])",
            f"s.reshape({name}, [({shape}[0] + 2) // 3, 3, *{shape}[1:]])",
            f"s.split_phases({name})",
            f"s.hoist({name}, {axis})",
            f"s.mirror({name}, {axis}, s[{name}].op.axis[0])",
            f"s.split_terms({name}, {[self.random.choice([1, 2, 3, 8]) for _ in op.axis]})",
            *(
                f"s.merge([{name}, {x}])"
                for x in others
                if x not in self.ragged | {*self.program.tileable}
            ),
            *(
                f"s.reshape_read({x}, [1, math.prod({x}.shape[:2]), *{x}.shape[2:]], [{name}])"
                for x, tensor in self.tensors().items()
                if any(each is tensor for each in op.input_tensors)
            ),
        ]
        # Those that apply to few stages are tried first.
        calls = self.random.sample(calls, len(calls))
        calls.sort(key=lambda call: call.startswith(("s.specialize", "s.reshape")))
        for call in calls if alone else ():
            try:
                exec(call, self.namespace)
            except ScheduleError:
                continue
            self.lines.append(call)
            named = {tensor.op for tensor in self.tensors().values()}
            for at, stage in enumerate(self.s.stages):
                if stage.origin_op not in named:
                    self.run(f"R{len(self.lines)} = s.stages[{at}].origin_op.output(0)")
            for each in self.stages():
                self.note_early_reads(each)
            return

    def note_early_reads(self, name):
        """What a new stage reads outside its reduce loops, and whether their ranges are affine."""
        if (reduction := self.stage(name).op.reduction) is not None:
            early = set(tensors_read(reduction.init))
            self.program.read_early |= {x for x, each in self.tensors().items() if each in early}
            ends = str(reduction.ranges)
            self.ragged |= {name} if "//" in ends or "%" in ends else set()

    def write(self):
        tested = [x for x in self.stages() if "%" in str(self.stage(x).op.expressions)]
        if self.chance(0.3 + 0.3 * bool(tested)):
            self.restate(self.random.choice(tested * 3 + self.stages()))
        for name in self.stages():
            if name in self.program.tileable and self.chance(0.8):
                self.tensorize(name, *self.program.tileable[name])
        actions = [self.split] * 5 + [self.reorder] * 3 + [self.fuse] * 2
        actions += [self.cache_read, self.cache_write, self.rfactor, self.layout, self.tile]
        actions += [self.mark_early, self.skew]
        for _ in range(self.random.randint(0, 4 + 2 * len(self.stages()))):
            self.random.choice(actions)(self.random.choice(self.stages()))
        for name in reversed(self.stages()):
            self.place(name)
        for name in self.stages():
            if name not in self.inlined:
                self.annotate(name)
        for name in self.stages():
            if name in self.places and self.chance(0.3):
                self.roll(name)

    def free_loops(self, name):
        """How many of the loops are outside any intrinsic."""
        return len(self.loops(name)) - self.tiles.get(name, 0)

    def tensorize(self, name, kind, dtype):
        width, depth = self.random.choice([4, 2, 3, 8]), self.random.choice([2, 4, 3])
        last = len(self.stage(name).op.axis) - 1
        self.run(f"s[{name}].split({self.loop(name, last)}, factor={width})")
        intrinsic = f'intrinsics.add({width}, "{dtype}")'
        if kind == "dot":
            self.run(f"s[{name}].split({self.loop(name, -1)}, factor={depth})")
            self.run(f"s[{name}].reorder({self.loop(name, -2)}, {self.loop(name, -3)})")
            intrinsic = f'intrinsics.dot({width}, {depth}, "{dtype}")'
        self.tiles[name] = 1 + (kind == "dot")
        self.run(f"s[{name}].tensorize({self.loop(name, -self.tiles[name])}, {intrinsic})")

    def split(self, name, position=None):
        if not 0 < self.free_loops(name) < _MAX_LOOPS:
            return
        position = self.random.randrange(self.free_loops(name)) if position is None else position
        is_ragged = name in self.ragged and self.loops(name)[position].is_reduce
        how = "nparts" if self.chance(0.2) and not is_ragged else "factor"
        factor = self.random.choice(_FACTORS)
        factor = "p" if "p" in self.namespace and not is_ragged and self.chance(0.08) else factor
        self.irregular |= {name} if how == "nparts" or factor == "p" else set()
        self.run(f"s[{name}].split({self.loop(name, position)}, {how}={factor})")

    def tile(self, name):
        spatial = [at for at, each in enumerate(self.loops(name)) if not each.is_reduce]
        if len(spatial) >= 2 and name not in self.tiles and self.free_loops(name) < _MAX_LOOPS:
            x, y = (self.loop(name, at) for at in self.random.sample(spatial, 2))
            factors = [self.random.choice(_FACTORS) for _ in range(2)]
            self.run(f"s[{name}].tile({x}, {y}, {factors[0]}, {factors[1]})")

    def fuse(self, name):
        loops = self.loops(name)[: self.free_loops(name)]
        pairs = [
            at
            for at in range(len(loops) - 1)
            if loops[at].is_reduce == loops[at + 1].is_reduce
            and not (loops[at].is_reduce and name in self.ragged)
        ]
        if pairs or not self.loops(name):
            self.irregular.add(name)
            first = self.random.choice(pairs) if pairs else None
            fused = [self.loop(name, first + at) for at in range(2)] if pairs else []
            self.run(f"s[{name}].fuse({', '.join(fused)})")

    def skew(self, name):
        loops = self.loops(name)[: self.free_loops(name)]
        pairs = [
            (a, b)
            for a, b in itertools.permutations(range(len(loops)), 2)
            if loops[a].is_reduce == loops[b].is_reduce
            and not (loops[a].is_reduce and name in self.ragged)
        ]
        if pairs and name not in self.irregular:
            self.irregular.add(name)
            outer, inner = (self.loop(name, at) for at in self.random.choice(pairs))
            self.run(f"s[{name}].skew({outer}, {inner}, {self.random.choice([1, 2, -1])})")

    def reorder(self, name):
        loops = self.loops(name)[: self.free_loops(name)]
        movable = [at for at, x in enumerate(loops) if not (x.is_reduce and name in self.ragged)]
        if len(movable) > 1:
            chosen = self.random.sample(movable, self.random.randint(2, len(movable)))
            self.run(f"s[{name}].reorder({', '.join(self.loop(name, at) for at in chosen)})")

    def mark(self, name, position, kind):
        self.unordered |= set() if kind == "unroll" else {self.loops(name)[position]}
        self.run(f"s[{name}].{kind}({self.loop(name, position)})")

    def mark_early(self, name):
        """An annotation that the calls after it must carry along or drop."""
        if self.free_loops(name):
            position = self.random.randrange(self.free_loops(name))
            is_reduce = self.loops(name)[position].is_reduce
            self.mark(name, position, "vectorize" if is_reduce or self.chance(0.5) else "parallel")

    def new_stage(self, call, like):
        name = f"C{len(self.lines)}"
        self.run(f"{name} = first({call})")
        self.ragged |= {name} if like in self.ragged else set()
        return name

    def cache_read(self, name):
        read = set(self.stage(name).op.input_tensors)
        options = [
            key
            for key, tensor in self.tensors().items()
            if tensor in read and key not in self.program.read_early
        ]
        if options:
            self.new_stage(f's.cache_read({self.random.choice(options)}, "local", [{name}])', None)

    def cache_write(self, name):
        # The cache would take over operands that must stay as the intrinsic found them.
        if name not in self.tiles:
            cache = self.new_stage(f's.cache_write({name}, "local")', name)
            self.irregular |= {cache} if name in self.irregular else set()

    def rfactor(self, name):
        reduce = [at for at, each in enumerate(self.loops(name)) if each.is_reduce]
        if reduce and name not in self.tiles and name not in self.ragged:
            axis = self.loop(name, self.random.choice(reduce))
            position = self.random.randint(0, len(self.stage(name).op.axis))
            self.new_stage(f"s.rfactor({name}, {axis}, {position})", None)

    def layout(self, name):
        rank = len(self.stage(name).op.axis)
        if self.touches_tile(name) or name in self.laid_out or rank not in _LAYOUTS:
            return
        self.laid_out.add(name)
        if self.chance(0.25):
            axis = f"s[{name}].op.axis[{self.random.randrange(rank)}]"
            self.run(f"s[{name}].storage_align({axis}, {self.random.choice([8, 5])}, 1)")
        else:
            mapping = f"lambda {', '.join('abc'[:rank])}: {self.random.choice(_LAYOUTS[rank])}"
            self.run(f"s[{name}].transform_layout({mapping})")

    def sites(self, name):
        """The loops that all of a stage's work is inside, as (stage, position)."""
        found = [(name, at) for at in range(self.free_loops(name))]
        while name in self.places:
            name, depth = self.places[name]
            found += [(name, at) for at in range(depth + 1)]
        return found

    def place(self, name):
        if name in self.program.read_early:
            return
        if self.is_argument(name):
            return
        if not self.stage(name).op.reduce_axis and not self.touches_tile(name) and self.chance(0.2):
            self.inlined.add(name)
            self.run(f"s[{name}].compute_inline()")
            return
        first, *others = [self.sites(each) for each in self.readers(name)] or [[]]
        common = [site for site in first if all(site in each for each in others)]
        if common and self.chance(0.75):
            parent, at = self.places[name] = self.random.choice(common)
            self.run(f"s[{name}].compute_at(s[{parent}], {self.loop(parent, at)})")
            if self.chance(0.05):
                del self.places[name]
                self.run(f"s[{name}].compute_root()")

    def annotate(self, name):
        count = self.free_loops(name)
        if count and self.chance(0.1):
            at = self.random.randrange(count)
            self.split(name, at)
            # What was attached at that loop follows it to its inner part.
            for inner, (parent, depth) in self.places.items():
                if parent == name and depth >= at:
                    self.places[inner] = parent, depth + self.free_loops(name) - count
        loops = self.loops(name)[: self.free_loops(name)]
        for at, loop in enumerate(loops):
            extent = loop.dom.extent
            extent = extent if isinstance(extent, int) else largest("n")
            if self.chance(0.5 if at == len(loops) - 1 else 0.05):
                kind = "vectorize"
            elif not loop.is_reduce and self.chance(0.3 if at == 0 else 0.05):
                kind = "parallel"
            elif self.unrolled * extent <= _MAX_UNROLLED and self.chance(0.2):
                kind, self.unrolled = "unroll", self.unrolled * max(extent, 1)
            else:
                continue
            self.mark(name, at, kind)
        read = set(self.stage(name).op.input_tensors)
        options = [key for key, tensor in self.tensors().items() if tensor in read]
        if loops and options and self.chance(0.06):
            axis = self.loop(name, self.random.randrange(len(loops)))
            self.run(f"s[{name}].prefetch({self.random.choice(options)}, {axis}, 2)")

    def roll(self, name):
        parent, position = self.places[name]
        is_serial = self.loops(parent)[position] not in self.unordered
        if is_serial and parent not in self.irregular and not self.touches_tile(name):
            self.run(f"s[{name}].rolling_buffer()")
