"""The layout of XLA's C interface in `ffi.py` matches the header that JAX ships."""

import re
from pathlib import Path

import jax
import pytest
from helpers import run_python

from densor.runtime import ffi

TEXT = (Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text()
TEXT = TEXT.replace("InternalExtension_", "Extension_").replace(
    "InternalExtension", "Extension_Base"
)  # Newer headers use these.
HEADER = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\);", r"void* \1;", re.sub(r"//.*", "", TEXT))


def layout(struct):
    """Return the offset of each field of a struct and its size, by the rules of C on a 64-bit machine."""
    offsets, end = {}, 0
    for field in re.search(rf"struct XLA_FFI_{struct} {{(.*?)}}", HEADER, re.DOTALL)[1].split(";")[:-1]:
        kind, name = re.fullmatch(r"\s*(.*?)\s*(\w+)\s*", field, re.DOTALL).groups()
        if "*" in kind or kind in ("size_t", "int64_t"):
            size = 8
        elif f"struct {kind} {{" in HEADER:
            size = layout(kind.removeprefix("XLA_FFI_"))[1]
        else:
            assert kind in ("int", "XLA_FFI_Handler_Traits") or re.search(rf"enum( {kind})? {{[^}}]*}} {kind};", HEADER)
            size = 4
        offsets[name] = end + -end % min(size, 8)
        end = offsets[name] + size
    return offsets, end + -end % 8


@pytest.mark.parametrize(("struct", "field"), ffi.OFFSETS)
def test_offset(struct, field):
    assert layout(struct)[0][field] == ffi.OFFSETS[struct, field]


@pytest.mark.parametrize("struct", ffi.ARGUMENTS)
def test_arguments(struct):
    fields = ("struct_size", "extension_start", *ffi.ARGUMENTS[struct])
    assert layout(struct) == ({field: 8 * n for n, field in enumerate(fields)}, 8 * len(fields))


def test_versions():
    installed = tuple(int(re.search(rf"#define XLA_FFI_API_{part} (\d+)", HEADER)[1]) for part in ("MAJOR", "MINOR"))
    assert installed[0] == ffi.API_VERSION[0]
    assert installed >= ffi.API_VERSION
    assert f"XLA_FFI_Extension_Metadata = {ffi.METADATA_EXTENSION}" in HEADER


def test_a_refused_handshake_falls_back_with_a_warning():
    output = run_python(
        """
import warnings, densor as dn
from densor.runtime import ffi
ffi.API_VERSION = (99, 0)
with warnings.catch_warnings(record=True) as caught:
    kernel = dn.define("def f(float(N) x) -> s { s +=! x(i) }", backend="cpu")
    print(kernel([1.0, 2.0]), kernel.explain([1.0, 2.0]), [w.category.__name__ for w in caught], caught[0].message)
""",
        JAX_PLATFORMS="cpu",
    )
    assert output.startswith("3.0 ")
    assert "['DensorWarning']" in output
    assert "slower xla back end" in output
