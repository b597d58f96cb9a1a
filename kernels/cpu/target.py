"""What the CPU that Numba compiles for can do. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose another."""

from numba.core import codegen, config

_listed = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
FEATURES = frozenset(name[1:] for name in _listed.split(",") if name.startswith("+"))

AVX512 = {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= FEATURES
AVX2 = "avx2" in FEATURES
X86 = "sse2" in FEATURES or AVX2

LANES = 16 if AVX512 else 8 if AVX2 else 4
"""The 32-bit numbers in one register."""
REGISTERS = 16 if X86 and not AVX512 else 32
BYTE_OFFSET = 128 if X86 else 0
"""What to add to an int8 code for the left side of `dot_bytes`: x86 reads that side as unsigned, Arm as signed."""
