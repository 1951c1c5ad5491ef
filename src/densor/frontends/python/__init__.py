"""The Python front end: `densor.map_reduce`, which makes a kernel from a JAX function of single points.

The user's function is called the *term*. Each call of the kernel traces the term to a jaxpr, and translates that to the
compiler's intermediate representation (IR), which the text front end produces too.

    api          `map_reduce` and its kernel object: start with this file
    signature    parses a signature such as "i, j -> i", and matches it with the arguments of a call
    reductions   checks what the term returns, and adds the steps that reduce it
    lowering     divides the term's operations between JAX and the IR, and translates those for the IR
    tensors      represents a small array inside the term as one scalar expression, and rearranges such arrays
    elementwise  translates JAX's elementwise primitives
    tiled        computes a kernel with JAX alone, if its term cannot be translated
"""
