"""What the CPU that Numba compiles for can do. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose another."""

from llvmlite import binding as llvm
from numba.core import codegen, config

_SUM_OF_PRODUCTS = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @probe(<16 x i8> %x, <16 x i8> %y) {
  %left = sext <16 x i8> %x to <16 x i32>
  %right = sext <16 x i8> %y to <16 x i32>
  %products = mul <16 x i32> %left, %right
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}
"""


def has_arm_dot_product(triple: str, name: str, features: str) -> bool:
    """LLVM may know this from the CPU's name alone, so it is asked to compile such a product."""
    if not triple.startswith(("aarch64", "arm64")):
        return False
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(triple).create_target_machine(name, features)
    return "sdot" in machine.emit_assembly(llvm.parse_assembly(_SUM_OF_PRODUCTS))


_settings = vars(config)  # Numba fills these in from the environment
_name = llvm.get_host_cpu_name() if _settings["CPU_NAME"] is None else _settings["CPU_NAME"]
_listed = codegen.get_host_cpu_features() if _settings["CPU_FEATURES"] is None else _settings["CPU_FEATURES"]
FEATURES = frozenset(name[1:] for name in _listed.split(",") if name.startswith("+"))
if has_arm_dot_product(llvm.get_process_triple(), _name, _listed):
    FEATURES |= {"dotprod"}

AVX512 = {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= FEATURES
AVX2 = "avx2" in FEATURES
X86 = "sse2" in FEATURES or AVX2
VNNI = "avx512vnni" in FEATURES if AVX512 else "avxvnni" in FEATURES
WORD_POPCOUNT = AVX512 and "avx512vpopcntdq" in FEATURES
"""Whether one instruction counts the bits of 32-bit lanes. Elsewhere it is much cheaper to count those of bytes."""

LANES = 16 if AVX512 else 8 if AVX2 else 4
"""The 32-bit numbers in one register."""
REGISTERS = 16 if X86 and not AVX512 else 32
BYTE_OFFSET = 128 if X86 else 0
"""What to add to an int8 code for the left side of `dot_bytes`: x86 reads that side as unsigned, Arm as signed."""
