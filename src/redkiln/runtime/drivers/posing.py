"""HSA_OVERRIDE_GFX_VERSION makes HIP take one AMD chip for another. It then loads only the other's code."""

from redkiln.core.targets import Target, get_target, target_names
from redkiln.errors import DeviceError
from redkiln.system.topology import OVERRIDE


def _revision(chip: str) -> str:
    """The chip's name without its last digit, which tells apart chips of one instruction set."""
    return chip[:-1]


def stand_in(chip: str) -> Target | None:
    """The chip's target, or else the humblest that is known of its revision."""
    known = [name for name in target_names() if _revision(name) == _revision(chip)]
    targets = map(get_target, [chip] if chip in known else known)
    return min(targets, key=lambda target: (len(target.dot_types), target.registers_per_unit), default=None)


def can_pose(chip: str, posed: str) -> bool:
    """Whether the real chip has all that code for the other may use."""
    real, other = stand_in(chip), stand_in(posed)
    if chip == posed or not (real and other):
        return chip == posed
    if real.family == "cdna":  # Each renumbers instructions, or has new rules for registers.
        return real == other
    return (
        real.family == other.family
        and _revision(chip) >= _revision(posed)  # gfx115x has scalar floats, which gfx110x lacks.
        and other.dot_types <= real.dot_types
        and other.isa.start_hazard >= real.isa.start_hazard
    )


def refusal(chip: str, posed: str) -> DeviceError:
    remedy = (
        f"redkiln builds for {chip} itself" if chip in target_names() else f"{chip} needs a later redkiln"
    )
    return DeviceError(
        f"{OVERRIDE} makes a {chip} pose as {posed}, whose code it cannot run. Unset it: {remedy}."
    )
