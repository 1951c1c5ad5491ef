"""An alias for the module `densor.compiler.kernel`, which the first release names in the pickle of a `Kernel`."""

import sys

from densor.frontends.text import kernel

sys.modules[f"{__name__}.kernel"] = kernel
