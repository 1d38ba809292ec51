"""The catalogue beside the saved values, as `redkiln rocm show` prints it."""

import os
from collections.abc import Iterator
from typing import Any

from redkiln.errors import InputError
from redkiln.rocm import catalogue, profiles
from redkiln.rocm.catalogue import Solver, Variable
from redkiln.rocm.profiles import Standing
from redkiln.rocm.store import Config


def _standing(variable: Variable, config: Config) -> Standing:
    return profiles.standing(variable, config) if isinstance(variable, Solver) else Standing("yes")


def select(config: Config, query: str, *, everything: bool, unavailable: bool) -> list[Variable]:
    """The saved variables, unless the arguments ask for others."""
    chosen = [variable for variable in catalogue.variables().values() if variable.matches(query)]
    if not chosen:
        raise InputError(f"No variable matches {query!r}. `redkiln rocm show --all` lists them.")
    if unavailable:
        if config.profile is None:
            raise InputError("No profile is chosen. Choose one first: redkiln rocm profile auto")
        return [variable for variable in chosen if _standing(variable, config).unavailable]
    return (
        chosen if query or everything else [variable for variable in chosen if variable.name in config.values]
    )


def profile_line(config: Config) -> str:
    chip = f", for {config.chip}" if config.chip else ""
    return f"Profile: {config.profile or 'none'}{chip}. Values set: {len(config.values)}."


def notes(variable: Variable, config: Config) -> list[str]:
    """What holds for this variable under these settings, in this environment."""
    found = [_standing(variable, config).reason, profiles.caution(variable.name, config)]
    inherited, saved = os.environ.get(variable.name), config.values.get(variable.name)
    if inherited is not None and inherited != saved:
        found.append(
            f"The environment has {inherited!r}" + (", which this value replaces." if saved else ".")
        )
    return [note for note in dict.fromkeys(found) if note]


def as_lines(chosen: list[Variable], config: Config, *, detailed: bool) -> Iterator[str]:
    yield profile_line(config)
    for group, members in catalogue.by_group(chosen).items():
        yield from ("", group)
        for variable in members:
            mark = " [unavailable]" if _standing(variable, config).unavailable else ""
            yield f"  {variable.name} = {variable.label(config.values.get(variable.name))}{mark}"
            choices = ", ".join(map(variable.label, variable.choices))
            facts = [variable.meaning, f"Type: {choices or variable.type}. {variable.details()}".strip()]
            yield from (f"      {line}" for line in (facts if detailed else []) + notes(variable, config))


def as_data(chosen: list[Variable], config: Config) -> dict[str, Any]:
    entries = {}
    for variable in chosen:
        value = config.values.get(variable.name)
        entry: dict[str, Any] = {
            "value": value,
            "group": variable.group,
            "type": variable.type,
            "meaning": variable.meaning,
            "default": variable.default or None,
            "choices": variable.choices,
            "notes": notes(variable, config),
        }
        if isinstance(variable, Solver):
            entry |= {
                "state": {None: "unset", variable.on: "on", variable.off: "off"}[value],
                "solvers": variable.solvers,
                "dtypes": variable.dtypes,
                "directions": variable.directions,
                "generations": variable.support,
                "only": variable.only,
                "standing": _standing(variable, config).status,
            }
        entries[variable.name] = entry
    return {"profile": config.profile, "chip": config.chip, "variables": entries}
