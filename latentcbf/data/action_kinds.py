"""Decide the kind of each action dimension: from the declaration, then metadata, then conclusive evidence."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from latentcbf.data.action_evidence import ActionSample, Evidence, collect_evidence
from latentcbf.data.action_names import GRIPPER_WORD, contains_word, parse_action_kind, parse_suffix_kind
from latentcbf.data.declaration import ActionDeclaration
from latentcbf.errors import DataError
from world_model.spec import ActionKind, RobotSpec


class AmbiguousActionError(DataError):
    """The kind of an action dimension is neither declared nor evident."""


class KindHint(NamedTuple):
    """The kind that metadata gives to one dimension."""

    kind: ActionKind
    origin: str  # for messages
    is_authoritative: bool = False  # if not, conclusive evidence for another kind makes the dimension ambiguous


def apply_declaration(spec: RobotSpec, declaration: ActionDeclaration) -> RobotSpec:
    """Return `spec` with the names, the rate and the listed dimensions of `declaration`, which is validated."""
    declaration.validate(spec.action_size)
    absolute = declaration.absolute if isinstance(declaration.absolute, list) else []
    return replace(
        spec,
        action_names=declaration.names or spec.action_names,
        control_rate=declaration.rate or spec.control_rate,
        absolute_actions=absolute,
        binary_actions=declaration.binary or [],
    )


def resolve_action_kinds(
    spec: RobotSpec,
    declaration: ActionDeclaration,
    sample: ActionSample,
    hints: Sequence[KindHint | None] = (),
    previous_kinds: Sequence[ActionKind] = (),
) -> RobotSpec:
    """Return `spec` with `declaration` applied and the kind of every dimension decided.

    Args:
        spec: Supplies the action size and names. Its kinds are ignored.
        declaration: Takes precedence over everything else.
        sample: The episodes from which evidence is collected.
        hints: The dataset's metadata for each dimension, if it has any besides names.
        previous_kinds: Those of the episodes that are already stored.

    Raises:
        AmbiguousActionError: With the evidence for each dimension, and a declaration to paste on its last line.
    """
    spec, findings = apply_declaration(spec, declaration), []
    names = spec.action_names or [""] * spec.action_size
    for dimension, finding in enumerate(collect_evidence(sample)):
        is_unused = finding.is_always_zero
        if is_unused and (declaration.low or declaration.high):  # its kind matters only if the bounds let it vary
            finding = finding._replace(is_conclusive=False)
        finding = _apply_metadata(finding, names[dimension], hints[dimension] if hints else None, is_unused)
        if previous_kinds:
            finding = _apply_previous_kind(finding, previous_kinds[dimension], is_unused)
        findings.append(_apply_declared_kind(finding, dimension, declaration))
    absolute, binary = ([i for i, x in enumerate(findings) if x.kind == kind] for kind in ("target", "binary"))
    spec = replace(spec, absolute_actions=absolute, binary_actions=binary)
    if not all(finding.is_conclusive for finding in findings):
        raise AmbiguousActionError(_format_ambiguity(spec, findings))
    return spec


def _apply_metadata(finding: Evidence, name: str, hint: KindHint | None, is_unused: bool) -> Evidence:
    if not (hint and hint.is_authoritative):
        if kind := parse_suffix_kind(name):
            hint = KindHint(kind, "its name", is_authoritative=True)
        elif kind := parse_action_kind(name):
            hint = KindHint(kind, "its name")
    is_gripper_switch = finding.has_two_levels and contains_word(name, GRIPPER_WORD)
    if is_gripper_switch and not (hint and hint.kind == "velocity"):
        return Evidence("binary", True, f"{finding.description}; named as a gripper", True)
    if hint is None:
        return finding
    description = f"{finding.description}; {hint.kind} according to {hint.origin}"
    if not hint.is_authoritative and finding.is_conclusive and not is_unused:
        return finding._replace(is_conclusive=_has_same_hold(finding.kind, hint.kind), description=description)
    return Evidence(hint.kind, True, description)


def _apply_previous_kind(finding: Evidence, kind: ActionKind, is_unused: bool) -> Evidence:
    description = f"{finding.description}; {kind} in the stored episodes"
    if finding.is_conclusive and not is_unused and not _has_same_hold(finding.kind, kind):
        return finding._replace(is_conclusive=False, description=description)
    return Evidence(kind, True, description)


def _apply_declared_kind(finding: Evidence, dimension: int, declaration: ActionDeclaration) -> Evidence:
    absolute, binary = declaration.absolute, declaration.binary
    if binary and dimension in binary:
        return Evidence("binary", True, "declared")
    if isinstance(absolute, list) and dimension in absolute:
        return Evidence("target", True, "declared")
    if finding.kind == "binary" and binary is None:
        return finding._replace(is_conclusive=finding.is_conclusive or absolute is True)
    if absolute is not None:
        return Evidence("target" if absolute is True else "velocity", True, "declared")
    return finding._replace(kind="target", is_conclusive=False) if finding.kind == "binary" else finding


def _has_same_hold(kind: ActionKind, other_kind: ActionKind) -> bool:
    """Return whether both kinds are stopped in the same way: by 0, or by repeating the last command."""
    return (kind == "velocity") == (other_kind == "velocity")


def _format_ambiguity(spec: RobotSpec, findings: list[Evidence]) -> str:
    ambiguous = [dimension for dimension, finding in enumerate(findings) if not finding.is_conclusive]
    lines = [f"robot.absolute and robot.binary must be declared, got action dimensions {ambiguous} of ambiguous kind:"]
    for dimension, finding in enumerate(findings):
        name = f" ({spec.action_names[dimension]})" if spec.action_names else ""
        summary = finding.kind if finding.is_conclusive else f"AMBIGUOUS, possibly {finding.kind}"
        lines.append(f"  {dimension}{name}: {summary}: {finding.description}")
    lines += [
        "A fault repeats the last command of a target (robot.absolute) or a binary dimension, and sends 0 to the rest.",
        "Check each ambiguous dimension against the robot's controller, correct this declaration, and add it:",
        f"robot.absolute={spec.absolute_actions} robot.binary={spec.binary_actions}".replace(", ", ","),
    ]
    return "\n".join(lines)
