"""Run a study: named steps, each one of the commands, over one or several models."""

from jobs.study.running import run_study

__all__ = ["run_study"]
