"""Checks, after each scheduling call, that the stages which it changed keep their dependences."""

from contextlib import suppress

from tedsl.compute.tensor import Operation
from tedsl.errors import TedslError
from tedsl.schedule.analysis.dependences import DependenceError, check_order
from tedsl.schedule.analysis.distances import legal_skews
from tedsl.schedule.analysis.groups import partners
from tedsl.schedule.analysis.preview import models_of
from tedsl.schedule.calls import blaming, call_site
from tedsl.schedule.sets import sessions
from tedsl.schedule.state import Mark, StageState, State, names


def check_call(before: State, after: State, changed: list[Operation], primitive: str) -> None:
    """Refuses a call that breaks a dependence. Most stages have none, and cost nothing here."""
    checked: set[Operation] = set()
    for stage in (after[key] for key in changed):
        if (stage.op.carry or stage.home or stage.sharing) and stage.key not in checked:
            nest = _nest(after, stage)
            checked.update(each.key for each in nest)
            with sessions.session():
                if (error := _broken(after, nest)) is not None:
                    raise _refusal(before, after, stage, primitive, error)


def _nest(state: State, stage: StageState) -> list[StageState]:
    """The outermost recurrence around a stage, with its partners and their cells."""
    while stage.home is not None:
        stage = state[stage.home.parent]
    found = {each.key for each in partners(state, stage)}
    pending = list(found)
    for key in pending:
        inner = [state[each.op] for each in state[key].op.input_tensors if state[each.op].home]
        for each in (x for cell in inner for x in partners(state, cell)):
            if each.key not in found:
                found.add(each.key)
                pending.append(each.key)
    return [state[key] for key in state.stages if key in found] if len(found) > 1 else [stage]


def _broken(state: State, nest: list[StageState]) -> DependenceError | None:
    try:
        models = models_of(state, nest)
        for model in models.values():
            if (model.op.carry and not model.group) or (model.group and model is model.group[-1]):
                with sessions.budget(f"`{model.stage.name}`"):
                    check_order(model.group or [model])
    except DependenceError as error:
        return error
    except TedslError:
        # A later call may repair it. If none does, lowering refuses.
        pass
    return None


def _refusal(
    before: State, after: State, stage: StageState, primitive: str, cause: DependenceError
) -> DependenceError:
    location = call_site()
    remedies = _remedies(before, after, after[cause.witness.source.stage], stage, cause)
    summary = f"cannot apply `{primitive}` to stage `{stage.name}` ({location})"
    error = DependenceError(summary, cause.explanation, *remedies)
    error.witness, error.loop, error.explanation = cause.witness, cause.loop, cause.explanation
    return blaming(error, location)


def _remedies(
    before: State, after: State, source: StageState, changed: StageState, cause: DependenceError
) -> list[str]:
    old = before.stages.get(source.key, source)
    reader = after[cause.witness.reader.stage]
    if source.op.carry is None or not (reader is source or reader.home):
        return ["share only loops outside that one, or give both stages the same order"]
    if changed.home is not None and changed.key is not source.key:
        return [f"keep that order: attach `{changed.name}` further inside `{source.name}`"]
    found = []
    if cause.loop is not None:
        free = []
        for loop in source.leaves:
            trial = after.changed(source, marks={loop: Mark("parallel", "")})
            free += [loop] if _broken(trial, _nest(trial, trial[source.key])) is None else []
        verdict = f"there is none across {names(free)}" if free else "every loop carries one"
        found.append(f"that is a dependence, and in this order {verdict}")
    else:
        found.append(f"the order {names(old.leaves)} is legal")
    with suppress(TedslError), sessions.budget(f"`{source.name}`"):
        if source.key.carry and not source.key.partners:
            found.append(legal_skews(source.definition, source.key, cause.loop is not None) or "")
    return found
