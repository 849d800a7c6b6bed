"""Goes on from a legal schedule with calls in any order and with no regard for the rules.

tedsl may refuse the result. If it does not, the answer must still be right.
"""

import tedsl
from tests.fuzz.schedules import Scheduler


class CarelessScheduler(Scheduler):
    def write(self):
        super().write()
        self.run("may_refuse = True")
        # Forgetting what is tensorized or laid out lets the legal moves break their own rules.
        self.tiles, self.ragged, self.laid_out = {}, set(), set()
        actions = [self.split, self.reorder, self.attach] * 3 + [self.fuse, self.any_mark] * 2
        actions += [self.cache_read, self.cache_write, self.rfactor, self.layout, self.tile]
        actions += [self.any_placing, self.skew, self.share, self.share]
        for _ in range(self.random.randint(1, 4)):
            try:
                self.random.choice(actions)(self.random.choice(self.stages()))
            except tedsl.ScheduleError:
                self.lines.pop()

    def attach(self, name):
        parent = self.random.choice(self.readers(name) or self.stages())
        if self.loops(parent):
            loop = self.loop(parent, self.random.randrange(len(self.loops(parent))))
            self.run(f"s[{name}].compute_at(s[{parent}], {loop})")

    def share(self, name):
        other = self.random.choice(self.stages())
        if self.loops(other):
            loop = self.loop(other, self.random.randrange(min(len(self.loops(other)), 3)))
            self.run(f"s[{name}].compute_root(); s[{other}].compute_root()")
            self.run(f"s[{name}].compute_with(s[{other}], {loop})")

    def any_mark(self, name):
        if self.loops(name):
            position = self.random.randrange(len(self.loops(name)))
            self.mark(name, position, self.random.choice(["vectorize", "parallel"]))

    def any_placing(self, name):
        call = self.random.choice(["compute_inline", "compute_root", "rolling_buffer"])
        self.run(f"s[{name}].{call}()")
