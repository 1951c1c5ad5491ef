"""Rules for the source as a whole: the layers of imports, and a docstring on every public name."""

import ast
import inspect
import sys

import pytest
from helpers import ROOT, run_python

import densor as dn

SOURCE = ROOT / "src" / "densor"
PACKAGES = ["plot", "flows", "transport", "ops", "compiler", "ode", "mcmc", "train"]
# Any other top-level module is shared: all may import it, and it imports no package.
MAY_IMPORT = {
    "plot": set(PACKAGES),
    "flows": {"ode", "transport"},
    "transport": {"ops", "compiler"},
    "ops": {"compiler"},
}
PEERS = {"blackjax", "diffrax", "geomloss", "halide", "numpyro", "nutpie", "ot", "ott", "pykeops", "torch"}


def imports(path):
    """Every module that a file names in an import, also inside functions."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_down():
    for path in set(SOURCE.rglob("*.py")) - {SOURCE / "__init__.py"}:
        own = path.relative_to(SOURCE).parts[0]
        for first, *rest in imports(path):
            assert first not in PEERS, f"{path} imports the peer {first}"
            assert [first, *rest[:1]] != ["jax", "_src"], f"{path} imports a private part of JAX"
            assert first != "densor" or rest, f"{path} imports all of densor"
            if first == "densor" and rest[0] in PACKAGES:
                assert rest[0] in {own, *MAY_IMPORT.get(own, ())}, f"{path} imports densor.{rest[0]}"


def test_the_back_ends_do_not_import_each_other_or_the_rules():
    banned = {"codegen": {"cpu", "cuda", "xla"}, "cpu": {"cuda"}, "cuda": {"cpu"}, "xla": {"codegen", "cpu", "cuda"}}
    for name, others in banned.items():
        for path in (SOURCE / "compiler" / name).glob("*.py"):
            used = {parts[2] for parts in imports(path) if parts[:2] == ["densor", "compiler"]}
            assert not used & {*others, "rules", "language"}, path


def test_importing_densor_loads_nothing_else():
    code = "import sys; before = set(sys.modules); import densor; print(*sorted(set(sys.modules) - before))"
    loaded = run_python(code).split()
    assert [name for name in loaded if name.split(".")[0] not in sys.stdlib_module_names] == ["densor", "densor.errors"]


def test_loading_a_package_keeps_what_jax_has_compiled():
    code = """
import equinox, jax, densor as dn  # On jax 0.12, importing Equinox has this effect itself.
twice = jax.jit(lambda x: print("traced") or 2 * x)
twice(1.0), [getattr(dn, name) for name in dn.__all__], twice(1.0)
"""
    assert run_python(code).split() == ["traced"]


def public_names():
    for name in dn.__all__:
        found = getattr(dn, name)
        if inspect.ismodule(found):
            yield name, found
            yield from ((f"{name}.{inner}", getattr(found, inner)) for inner in found.__all__)
        else:
            yield name, found


def own_docstring(value):
    """Not one that a dataclass or a named tuple makes up."""
    text = value.__doc__ or ""
    return "" if text.startswith(getattr(value, "__name__", "") + "(") else text


@pytest.mark.parametrize("package", ["", *(name for name in PACKAGES if name != "compiler")])
def test_every_public_name_has_a_docstring(package):
    missing = []
    for name, value in public_names():
        if name.rpartition(".")[0] != package:
            continue
        missing += [] if own_docstring(value) else [name]
        for member, inner in inspect.getmembers(value) if inspect.isclass(value) else ():
            code = inner.fget if isinstance(inner, property) else inner
            ours = inspect.isfunction(code) and code.__module__.startswith("densor")
            if ours and not member.startswith(("_", "tree_")) and not inspect.getdoc(inner):
                missing.append(f"{name}.{member}")
    assert not missing
