"""A small synthetic experiment in which the task decides which cue matters."""

from .experiment import run_demo

__all__ = ["run_demo"]
