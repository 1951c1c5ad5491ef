"""Helpers that several packages use. They import nothing from those packages."""
