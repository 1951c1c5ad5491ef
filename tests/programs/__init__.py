"""Random kernel programs, and an oracle for them that shares no code with the compiler."""

from programs.check import check_program
from programs.generator import random_program

__all__ = ["check_program", "random_program"]
