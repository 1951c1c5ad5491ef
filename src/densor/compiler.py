"""Makes `densor.compiler.kernel` an alias of the module `densor.frontends.text.kernel`.

A `Kernel` that was pickled by the first release refers to its module as `densor.compiler.kernel`.
"""

import sys

from densor.frontends.text import kernel

sys.modules[f"{__name__}.kernel"] = kernel
