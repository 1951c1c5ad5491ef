"""Helpers that several packages use. Nothing here imports another package of densor.

All packages report bad input in one way. An error names the argument in backticks, gives the value that was seen, and
says what to try. A plainly bad argument is a `ValueError` or a `TypeError`. An argument that breaks a rule of one
package, such as an array whose shape does not fit a kernel, raises that package's subclass of `DensorError`. Warnings
go through `errors.warn`. The arguments `key`, `devices`, `progress`, `epsilon` and `tol` mean the same everywhere.
"""
