"""Measurements of speed, memory and coverage. They are not part of the installed package."""
