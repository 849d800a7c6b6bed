"""Gives nests their isl models."""

from dataclasses import replace

from tedsl.compute.hints import hints_of
from tedsl.lower.idle_calls import report_still_buffer
from tedsl.lower.program import Nest, Program


def with_models(program: Program) -> Program:
    """Models the nests that have no model yet."""
    storage = dict(program.storage)

    def modelled(nest: Nest) -> Nest:
        if nest.cluster is None or nest.model:
            return nest
        model, inner = nest.cluster.modelled()
        storage.update(inner)
        family = {each.stage.key: each for each in model.family()}
        for key, own in inner.items():
            report_still_buffer(family[key].stage, own)
        return replace(
            nest,
            model=model,
            stages={key: each.stored_in or key for key, each in family.items()},
            rigid=tuple(key for key, each in family.items() if each.is_rigid),
            unlikely=tuple(key for key, each in family.items() if hints_of(each.op).is_unlikely),
        )

    return replace(program.each_nest(modelled), storage=storage)
