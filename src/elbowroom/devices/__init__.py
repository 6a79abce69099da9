"""Readings of the machine that need no framework."""
