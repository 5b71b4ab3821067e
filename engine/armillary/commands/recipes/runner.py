"""Decide which steps are out of date, and run those."""

import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack

from armillary.commands.base import Workers, Writer
from armillary.commands.recipes import records
from armillary.commands.recipes.recipe import Producers
from armillary.errors import ArmillaryError
from armillary.io.sources import linked_paths
from armillary.options.spelling import Caller, called_by
from armillary.store.atomic import check_output, locked

log = logging.getLogger(__name__)


def plan(steps: Mapping[str, Writer]) -> dict[str, str | None]:
    """For each step, why it would run; None if it is up to date. Changes nothing."""
    reasons: dict[str, str | None] = {}
    producers = Producers(steps)
    for name, step in steps.items():
        _check_intact(name, step)
        if not step.overwrite:
            _check_ownership(name, step)
        feeding = dict.fromkeys(
            producer for source in step.inputs for producer in producers.of(source)
        )
        causes = list(filter(reasons.get, feeding))
        reasons[name] = f"it follows {', '.join(causes)}" if causes else records.staleness(step)
    return reasons


def run_steps(steps: Mapping[str, Writer]) -> None:
    with ExitStack() as stack:
        # All at once, or a second run could replace an early output under this one's later steps.
        for step in steps.values():
            stack.enter_context(locked(step.output, "recipe"))
        for name, reason in plan(steps).items():
            if reason:
                check_output(steps[name].output, True, linked_paths(steps[name].inputs))
        workers = stack.enter_context(Workers())
        count = sum(_refresh(name, step, workers) for name, step in steps.items())
    log.info("Done: %d of %d steps ran", count, len(steps))


def _check_intact(name: str, step: Writer) -> None:
    """A changed store may hold someone's edits, and a growing one would keep its damage."""
    if (step.overwrite and not step.extends_output) or not records.is_damaged(step):
        return
    remedy = (
        "Restore it, or delete it to start again from the present files"
        if step.extends_output
        else "Pass --overwrite to make it again"
    )
    raise ArmillaryError(
        f"steps.{name}.output: {step.output} is damaged, or has been edited. {remedy}."
    )


def _check_ownership(name: str, step: Writer) -> None:
    if records.is_foreign(step):
        raise ArmillaryError(
            f"steps.{name}.output: {step.output} exists, and is not what the recipe wrote. "
            "Pass --overwrite to replace it."
        )
    if step.accumulates and (changed := records.changed_settings(step)):
        raise ArmillaryError(
            f"steps.{name}: the rows of {step.output} were added with another {changed}. "
            "Delete it to start again from the present files, or restore the setting."
        )


def _refresh(name: str, step: Writer, workers: Workers) -> bool:
    if not (reason := records.staleness(step)):
        log.info("%s: up to date", name)
        return False
    log.info("%s: running, since %s", name, reason)
    start, may_replace = time.monotonic(), step.overwrite or not step.accumulates
    try:
        with records.recording(step), called_by(Caller("recipe", step.options().values())):
            current = records.without_emptied_sources(step)
            outcome = current.changed(overwrite=may_replace).run(workers)
    except Exception:
        log.error("%s: failed after %.1f s", name, time.monotonic() - start)
        raise
    for line in filter(None, outcome.splitlines()):
        log.info("%s: %s", name, line)
    log.info("%s: finished in %.1f s", name, time.monotonic() - start)
    return True
