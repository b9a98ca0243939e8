"""The commands that only simulate a script. `fix` and `fit` return their exit status."""

import argparse
import dataclasses
import os
import shlex
import sys

from gpumagic.api import simulating
from gpumagic.api.report import Report
from gpumagic.capture.budget import Budget
from gpumagic.cli import output, verdicts
from gpumagic.cli.script import Script
from gpumagic.dryrun.job import OPERATORS_AT_FIRST, SimulationSetup, Trial
from gpumagic.fixes import diffs
from gpumagic.planner import correcting, fitting
from gpumagic.planner.setup import SCRIPT_VALUE, setup_for_script
from gpumagic.planner.simulation import DEFAULT_SECONDS, simulator
from gpumagic.planner.trials import Trials
from gpumagic.record.gaps import faults_ignored
from gpumagic.workspace import Workspace

_PLACEHOLDER = "{}"


def predict(script: Script, options: argparse.Namespace) -> Report:
    trial = Trial(options.time_limit or DEFAULT_SECONDS, Budget.of(options.detail).steps)
    return simulating.predict(_setup(script, options), trial, _is_quiet())


def needed_without_a_limit(script: Script) -> int | None:
    with faults_ignored():
        setup = setup_for_script(script.text, script.argv, script.package, None, None, 0)
        with simulator(dataclasses.replace(setup, segments=(), bystanders=()), _is_quiet()) as (running, _):
            trial = Trial(DEFAULT_SECONDS, is_unlimited=True, explain=False, most_operators=OPERATORS_AT_FIRST)
            return running.run(trial).peak
    return None


def fix(script: Script, options: argparse.Namespace) -> int:
    setup = _setup(script, options)
    with simulator(setup, _is_quiet()) as (running, tell):
        trials = Trials(Workspace({}), setup, running, options.time_limit or DEFAULT_SECONDS, tell)
        fixed, version = correcting.correct_script(trials, options.within)
    folder, diff = diffs.for_git(version.files if fixed.is_proved else {})
    if folder != os.getcwd():
        fixed = dataclasses.replace(fixed, notes=(f"Run `git apply` in {shlex.quote(folder)}.", *fixed.notes))
    output.write(repr(fixed))
    if options.json:
        output.write(verdicts.of_fix(fixed, diff), sys.stdout)
    else:
        sys.stdout.buffer.write(diff)
    return verdicts.STATUS[fixed.fits]


def fit(script: Script, options: argparse.Namespace) -> int:
    label = _searched_option(script.argv[1:])
    if label is None and options.step > 1:
        raise ValueError("`--step` is for a value, as in `gpumagic fit --step 16 train.py --size {}`.")
    variable = SCRIPT_VALUE if label else None
    options.on, has_gpus = fitting.gpus_to_start_from(options.on, variable)
    question = fitting.Question(variable, None, options.step, label, has_gpus, with_remedies=False)
    seconds = options.time_limit or DEFAULT_SECONDS
    *_, answer = fitting.answers(Workspace({}), _setup(script, options), question, seconds, _is_quiet())
    output.write(verdicts.of_fit(answer) if options.json else repr(answer), sys.stdout)
    return verdicts.STATUS[answer.can_fit]


def _searched_option(arguments: list[str]) -> str | None:
    """What to call the value: `--batch-size` for `--batch-size {}`, and `data.batch` for `data.batch={}`."""
    for before, word in zip(["", *arguments], arguments, strict=False):
        if _PLACEHOLDER in word:
            return word.partition(_PLACEHOLDER)[0].rstrip("=") or (before if before.startswith("-") else _PLACEHOLDER)
    return None


def _setup(script: Script, options: argparse.Namespace) -> SimulationSetup:
    script.enter_folder()
    return setup_for_script(script.text, script.argv, script.package, options.on, options.context, options.ranks)


def _is_quiet() -> bool:
    return not sys.stderr.isatty()
