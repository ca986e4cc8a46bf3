"""One matmul across chips and modes, and one overflow in both modes: `make demo`."""

import numpy as np

import npu_emu as ne

a, b = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
exact = a.astype(np.float64) @ b.astype(np.float64)

print("A 256 x 256 float32 matmul, against float64\n")
print(f"{'chip':6}{'setting':41}{'operands':10}{'result':10}{'bits':>5}{'max error':>11}")
for chip, changes in [
    ("cpu", {}),
    ("gpu", {"matmul_allow_hf32": True}),
    ("910A", {}),
    ("310P", {}),
    ("910B", {}),
    ("910B", {"matmul_allow_hf32": True}),
    ("910B", {"precision_mode": "force_fp32"}),
    ("910B", {"precision_mode": "force_fp16"}),
    ("A3", {"precision_mode": "allow_mix_precision_bf16"}),
    ("950", {"matmul_allow_hf32": True}),
    ("950", {"precision_mode": "cube_hif8"}),
]:
    with ne.settings(chip=chip, **changes):
        error, how = ne.compare(ne.matmul(a, b), exact), ne.explain("MatMul", "float32")
    setting = ", ".join(f"{name}={value}" for name, value in changes.items()) or "default"
    formats = f"{how.input!s:10}{how.output!s:10}"
    print(f"{chip:6}{setting:41}{formats}{error.effective_bits:5.1f}{error.max_abs:11.1e}")

print(f"\n{ne.explain('MatMul', 'float32', allow_hf32=True)}\n")

print("log(exp(20)) in float16, in both overflow modes\n")
for overflow in ("inf_nan", "saturation"):
    with ne.settings(overflow=overflow), ne.range_events() as events:
        power = ne.exp(np.float16(20))
        back = ne.log(power)
    print(
        f"{overflow:12}exp = {power.item():<9}log = {back.item():<10}overflows: {events.overflow}"
    )
print("\nUnder saturation the answer is finite and wrong, so a check for Inf misses it.")
