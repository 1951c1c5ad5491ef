"""The processor that code is generated for."""

import functools
from typing import NamedTuple

import llvmlite.binding as llvm


class Target(NamedTuple):
    name: str
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    has_fma: bool

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_windows(self) -> bool:
        return "-windows" in self.triple

    @property
    def is_gpu(self) -> bool:
        return self.triple.startswith("nvptx")


# The driver compiles this PTX for any card of compute capability 8.0 or later.
CUDA = Target("sm_80", "nvptx64-nvidia-cuda", "sm_80", "+ptx70", 4, 255, True)


def describe(triple: str, cpu: str, features: str) -> Target:
    """The target with these LLVM names. `features` is a list such as "+avx2,+fma"."""
    on = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    kinds = [
        ("NEON", triple.startswith(("aarch64", "arm64")), 16, 32, True),
        ("AVX-512", {"avx512f", "avx512vl", "avx512dq", "avx512bw"} <= on, 64, 32, True),
        ("AVX2", {"avx2", "fma"} <= on, 32, 16, True),
        ("SSE2" if triple.startswith("x86_64") else "generic", True, 16, 16, False),
    ]
    name, _, vector_bytes, registers, has_fma = next(kind for kind in kinds if kind[1])
    return Target(name, triple, cpu, features, vector_bytes, registers, has_fma)


@functools.cache
def host() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system
        features = ""
    return describe(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
