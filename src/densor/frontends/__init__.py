"""Front ends, which translate a user's kernel into a `kernels.ir.program.Program`. The only one is `text`."""
