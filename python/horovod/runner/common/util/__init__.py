"""Helpers for scripts that a launcher has started."""
