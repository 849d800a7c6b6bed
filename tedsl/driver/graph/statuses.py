"""Numbers all the ways in which a host graph's call can fail."""

from collections.abc import Mapping

from tedsl.driver.graph import steps as s
from tedsl.driver.graph.unit import Unit

# A message, whether it is of refused sizes, and the name of the variable that it blames.
_Meaning = tuple[str, bool, str | None]
_OUT_OF_RANGE: _Meaning = "a size that was computed is out of range", True, None


class Statuses:
    """`messages` and `preconditions` are a signature's, and `suspects` an artifact's.

    `broken` has the units that could never run, each with the reason.
    """

    def __init__(
        self, graph: s.Graph, units: Mapping[s.Run, Unit], broken: Mapping[s.Run, str]
    ) -> None:
        self._meanings: dict[s.Step, list[_Meaning]] = {}
        for step in s.walk(graph.steps):
            match step:
                case s.Check(_, message, suspects):
                    names: list[str | None] = [each.name for each in suspects]
                    self._meanings[step] = [(message, True, name) for name in names or [None]]
                case s.Run() if step in broken:
                    self._meanings[step] = [(broken[step], True, None)]
                case s.Run():
                    own = units[step].signature
                    numbered = enumerate(own.messages)
                    self._meanings[step] = [(x, at < own.preconditions, None) for at, x in numbered]
        found = (each for meanings in self._meanings.values() for each in meanings)
        ordered = sorted(dict.fromkeys([_OUT_OF_RANGE, *found]), key=lambda each: not each[1])
        self._numbers = {each: number for number, each in enumerate(ordered, 1)}
        self.messages = [message for message, _, _ in ordered]
        self.preconditions = sum(is_refusal for _, is_refusal, _ in ordered)
        self.suspects = {at: x for (_, _, x), at in self._numbers.items() if x is not None}
        self.out_of_range = self._numbers[_OUT_OF_RANGE]

    def of(self, step: s.Step) -> list[int]:
        """A check's status for each of its suspects, or a unit's for each of its own."""
        return [self._numbers[each] for each in self._meanings[step]]
