"""Running the checks, and saying what they found."""

import warnings
from dataclasses import dataclass
from typing import Literal

from maialens.analysis.sweeps import Model
from maialens.model.maia import OpeningWarning
from maialens.verification.checks import CHECKS, Check, NotApplicableError, SetUp
from maialens.verification.known_answers import KNOWN_ANSWERS

Status = Literal["ok", "FAILED", "not made"]


@dataclass(frozen=True, repr=False)
class Verdict:
    """What `verify` found. Printing it gives a line for each check."""

    about: str
    """The model and the device that were checked."""
    findings: dict[str, tuple[Status, str]]
    """For each check's claim, whether it holds, and the error measured or why none was."""

    @property
    def passed(self) -> bool:
        """Whether every check that could be made has passed."""
        return all(status != "FAILED" for status, _ in self.findings.values())

    def __repr__(self) -> str:
        lines = [f"  {s:9}{claim}: {detail}." for claim, (s, detail) in self.findings.items()]
        return "\n".join([self.about, *lines])


def verify(model: Model) -> Verdict:
    """Check that a model gives the right numbers on this machine and on its present device.

    It is compared with figures on record for its weights, with the CPU in float64, and with its own
    plain paths, and is tried on identities that hold for any weights.

    Args:
        model: The model, in fp32, with no hooks or SAEs on it.

    Returns:
        The findings. Their `passed` is false if there was any mismatch.

    >>> verify(model).passed
    True
    """
    call = model.new_call()
    if call.hooks or call.splices or model.precision != "fp32":
        raise ValueError("verify needs the model as it loads: in fp32, with no hooks or SAEs.")
    sources = dict.fromkeys(answer.source for answer in KNOWN_ANSWERS.get(model.name, ()))
    about = f"{model.name} ({model.fingerprint}) on {model.device}."
    about += f" Its known answers are from {', '.join(sources)}." if sources else ""
    setup = SetUp(model)
    with warnings.catch_warnings(action="ignore", category=OpeningWarning):
        return Verdict(about, {check.claim: _finding(check, setup) for check in CHECKS})


def _finding(check: Check, setup: SetUp) -> tuple[Status, str]:
    try:
        error = check.error(setup)
    except NotApplicableError as reason:
        return "not made", str(reason)
    # A device that cannot run something has failed the check, and the others are still wanted.
    except (RuntimeError, TypeError, ValueError) as fault:
        return "FAILED", f"{type(fault).__name__}: {fault}"
    status: Status = "ok" if error <= check.tolerance else "FAILED"
    return status, f"off by {error:.1e}, where {check.tolerance:.0e} is allowed"
