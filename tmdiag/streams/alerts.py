"""The alert log, the alerts' texts, and the detector of dead inputs."""

from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from tmdiag.base.arrays import Bits, Indices
from tmdiag.streams.change_points import ChangePoint
from tmdiag.streams.config import StreamConfig
from tmdiag.streams.machines import ScoreGap
from tmdiag.streams.schemas import Alert, AlertKind, MachineRole, Vitals
from tmdiag.streams.serialization import SavedArray

MAX_RECENT_ALERTS = 100
_REARM_SAMPLES = 2000  # a condition must be absent for this long before it is reported again
_MAX_NAMES = 8
_MIN_TOGGLES, _MIN_ACTIVE_STEPS = 40, 5  # before an input can count as dead
_MIN_IDLE_STEPS, _IDLE_FACTOR = 5, 5


class AlertDraft(NamedTuple):
    """An `Alert` without its number and position in the stream."""

    kind: AlertKind
    machine: MachineRole | None
    samples_ago: int
    message: str
    remedy: str
    inputs: tuple[int, ...] = ()


@dataclass
class AlertLog:
    count: int = 0
    n_collected: Annotated[int, Field(alias="collected")] = 0
    latest: list[Alert] = field(default_factory=list)
    last_active: Annotated[dict[str, int], Field(alias="standing")] = field(default_factory=dict)
    """For each reported condition, the sample count at which it last held."""

    def add(self, draft: AlertDraft, n_seen: int) -> None:
        fields = draft._asdict()
        since = max(0, n_seen - fields.pop("samples_ago"))
        self.latest.append(Alert(number=self.count, at_sample=n_seen, since_sample=since, **fields))
        self.count += 1

    def update_condition(self, condition: str, draft: AlertDraft | None, n_seen: int) -> None:
        """Add `draft` once when `condition` starts to hold. Pass None while it does not hold."""
        if draft:
            if condition not in self.last_active:
                self.add(draft, n_seen)
            self.last_active[condition] = n_seen
        elif n_seen - self.last_active.get(condition, n_seen) >= _REARM_SAMPLES:
            del self.last_active[condition]

    def collect_new(self) -> list[Alert]:
        """The alerts since the last call. The log is trimmed only here, so that none is missed."""
        new_alerts = [alert for alert in self.latest if alert.number >= self.n_collected]
        self.n_collected, self.latest = self.count, self.latest[-MAX_RECENT_ALERTS:]
        return new_alerts


@dataclass
class DeadInputDetector:
    """Detects bits that used to vary and have become constant. Each array is (n_bits,)."""

    toggles: SavedArray
    active_steps: Annotated[SavedArray, Field(alias="lively_steps")]
    idle_steps: Annotated[SavedArray, Field(alias="rest")]  # since the last toggle
    max_idle_steps: Annotated[SavedArray, Field(alias="longest_rest")]  # of completed idle runs

    def update(self, bits: Bits) -> Indices:
        """Given a step's rows and the row before them, return the bits that just became dead."""
        toggles = (bits[1:] ^ bits[:-1]).sum(axis=0, dtype=np.int64)
        is_active = toggles > 0
        self.toggles += toggles
        self.active_steps += is_active
        self.max_idle_steps = np.maximum(self.max_idle_steps, self.idle_steps * is_active)
        self.idle_steps = (self.idle_steps + 1) * ~is_active
        has_varied = (self.toggles >= _MIN_TOGGLES) & (self.active_steps >= _MIN_ACTIVE_STEPS)
        # Some inputs, such as a nearby wall, are often idle, so each has its own timeout.
        timeout = _MIN_IDLE_STEPS + _IDLE_FACTOR * self.max_idle_steps
        return np.flatnonzero(has_varied & (self.idle_steps == timeout))


def describe_change(change: ChangePoint, config: StreamConfig) -> AlertDraft:
    old, new = f"{change.before:.0%}", f"{change.after:.0%}"
    if change.kind == "class share":
        detail = f"class {config.space.names[change.series]} went from {old} to {new} of the labels"
    elif change.kind == "old rule fails":
        detail = f"a rule that was right on {old} of unseen samples is now right on {new}"
    else:
        detail = f"a rule that is now right on {new} of unseen samples was right on {old} before"
    message = f"The opponent changed behaviour about {change.samples_ago} samples ago: {detail}."
    remedy = (
        "Expect a dip while the machine relearns; a lower nStates makes that quicker. "
        "Diagnose the samples since the change on their own."
    )
    return AlertDraft("behaviour-change", None, change.samples_ago, message, remedy)


def describe_dead_inputs(bits: list[int], n_samples: int, config: StreamConfig) -> AlertDraft:
    names = ", ".join(map(config.spec.describe, bits[:_MAX_NAMES]))
    names += f" and {len(bits) - _MAX_NAMES} more" if len(bits) > _MAX_NAMES else ""
    message = f"An input went dead: {names} used to vary, but not in the last {n_samples} samples."
    remedy = "Check the code that computes it, unless the opponent really stopped doing this."
    return AlertDraft("dead-input", None, n_samples, message, remedy, tuple(bits))


def describe_frozen_real(n_samples: int) -> AlertDraft:
    detail = f"no state has moved in {n_samples} samples that should have taught it"
    remedy = "Check that learning is switched on, and that each snapshot is a fresh export."
    return AlertDraft("frozen", "real", n_samples, f"Your machine froze: {detail}.", remedy)


def describe_frozen_twin(n_samples: int, accuracy: float) -> AlertDraft:
    message = f"The twin froze: no automaton has flipped in {n_samples} samples, "
    message += f"though it is right on only {accuracy:.0%} of them."
    remedy = "These settings keep a machine from learning. Try a lower nStates or a higher T."
    return AlertDraft("frozen", "twin", n_samples, message, remedy)


def describe_collapse(role: MachineRole, vitals: Vitals) -> AlertDraft:
    subject, detail = "The twin", "every clause is empty"
    if vitals.mean_length is not None:
        detail = "the clauses of each class are all alike, and it does no better than the baseline"
    remedy = "Check that s is above 1. A full diagnosis searches for better settings."
    if role == "real":
        subject, remedy = "Your machine", f"Check for a reset or a wrong export. {remedy}"
    return AlertDraft("collapsed", role, 0, f"{subject} collapsed: {detail}.", remedy)


def describe_score_gap(gap: ScoreGap, config: StreamConfig) -> AlertDraft:
    real, twin = map(config.metric.format_score, (gap.real_score, gap.twin_score))
    message = f"Your machine fell behind its twin: it scored {real} on the last "
    message += f"{gap.n_samples} samples that both faced, and the twin {twin}."
    remedy = (
        "Check that the stream has the machine's real settings, and `resolvedAt` if labels come "
        "late. If so, suspect the code that learns or predicts. A full diagnosis names the "
        "likeliest mistake."
    )
    return AlertDraft("behind-twin", "real", gap.n_samples, message, remedy)
