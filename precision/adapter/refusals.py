"""What a device refuses, and what it runs on its AI CPU or sends to its host.

Operators have the names of PyTorch's `aten` library, without the underscore of an in-place form. A
rule covers an operator's in-place and `out=` forms too. Dtypes have PyTorch's names.
"""

import enum
import functools
import math
from typing import NamedTuple

from precision.adapter import Rule
from precision.chips import Chip, Family

MOST_AXES = Rule[float]("refusals.rank", ascend=8, pytorch=math.inf)
DEVICE_CASTS_NON_BLOCKING_COPIES = Rule("refusals.non_blocking", ascend=True, pytorch=False)
# Functions that a device runs as one operator, though they reach the emulator in parts or reshaped.
WHOLE_FUNCTIONS = frozenset(
    """matmul repeat_interleave layer_norm group_norm batch_norm mse_loss smooth_l1_loss
    binary_cross_entropy binary_cross_entropy_with_logits""".split()  # noqa: SIM905
)


class Treatment(enum.Enum):
    """What becomes of an operator's call in some dtype."""

    USUAL = enum.auto()  # No rule applies.
    REFUSED = enum.auto()  # A device refuses it. The emulator says so, and runs it.
    UNSUPPORTED = enum.auto()  # A device refuses it or is not known to run it. The emulator raises.
    AI_CPU = enum.auto()  # The AI CPU computes it in that dtype, with IEEE arithmetic.
    AI_CORE = enum.auto()  # The vector unit computes it in that dtype, with IEEE arithmetic.
    HOST = enum.auto()  # A CPU or GPU profile computes it in that dtype, as PyTorch's CPU does.
    IN_FLOAT32 = enum.auto()  # The operand is narrowed to float32, and the result widened again.


class DtypeRule(NamedTuple):
    """The `treatment` of each of `operators` in each of `dtypes`, and the way round a refusal."""

    operators: str
    dtypes: str
    treatment: Rule[Treatment]
    remedy: str = "Convert the operands with .float(), or compute on .cpu() copies."


def _on_ascend(fact: str, treatment: Treatment, **families: Treatment) -> Rule[Treatment]:
    """A rule for Ascend chips alone. `families` has the exceptions, by the names in `Family`."""
    exceptions = {Family[name]: other for name, other in families.items()}
    return Rule(f"refusals.{fact}", ascend=treatment, pytorch=Treatment.USUAL, families=exceptions)


_refused = functools.partial(_on_ascend, treatment=Treatment.REFUSED)
_unsupported = functools.partial(_on_ascend, treatment=Treatment.UNSUPPORTED)
_ai_cpu = functools.partial(_on_ascend, treatment=Treatment.AI_CPU)

DOUBLES = "float64 complex128"
_INTEGERS = "uint8 int8 int16 int32 int64"
_NOT_PLAIN_FLOATS = f"bool {_INTEGERS} float8_e4m3fn float8_e5m2 complex32 complex64"
_SPLIT_COMPLEX = "Work on the real and imaginary parts, which torch.view_as_real gives."

_PRODUCTS = "matmul mm bmm mv addmm addmv baddbmm addbmm"
_VARIANCES = "var std var_mean std_mean"
_SUMS = "add sub rsub"
_ARITHMETIC = f"{_SUMS} mul div neg pow exp sqrt sum mean cumsum eq ne"
_KIN_OF_ARITHMETIC = """abs reciprocal rsqrt floor_divide remainder fmod floor ceil round trunc frac
exp2 expm1 log log2 log10 log1p logaddexp logaddexp2 xlogy sin tan asin acos atan atan2 sinh cosh
tanh asinh acosh atanh erf erfc sigmoid deg2rad rad2deg ldexp maximum minimum clamp clamp_min
clamp_max addcmul addcdiv allclose nansum prod cumprod logsumexp max min amax amin aminmax trace
_log_softmax _safe_softmax tanh_backward sigmoid_backward _softmax_backward_data
_log_softmax_backward_data index_add index_put _index_put_impl _unsafe_index_put put scatter_add
erfinv logit logit_backward unfold_backward upsample_bicubic2d upsample_bicubic2d_backward"""

DTYPE_RULES = (
    DtypeRule(_PRODUCTS, _NOT_PLAIN_FLOATS, _refused("products")),
    DtypeRule(_PRODUCTS, DOUBLES, _unsupported("products")),
    DtypeRule("dot vdot", "int64", _refused("dot"), "Use (a * b).sum(), or convert with .float()."),
    DtypeRule("dot vdot", "float64", _unsupported("dot")),
    DtypeRule("addcmul addcdiv", "bool", _refused("addcmul")),
    DtypeRule("addcmul addcdiv", "complex32 complex64", _refused("addcmul"), _SPLIT_COMPLEX),
    DtypeRule("clamp clamp_min clamp_max", "bool complex32 complex64", _refused("clamp")),
    DtypeRule("lerp", _NOT_PLAIN_FLOATS, _refused("lerp"), "Write start + weight * (end - start)."),
    DtypeRule("lerp", DOUBLES, _unsupported("lerp")),
    DtypeRule(
        "masked_fill",
        f"uint8 int16 complex32 complex64 {DOUBLES}",
        _refused("masked_fill"),
        "Use torch.where, which takes every dtype.",
    ),
    DtypeRule(_VARIANCES, _NOT_PLAIN_FLOATS, _refused("var")),
    DtypeRule(_VARIANCES, DOUBLES, _unsupported("var")),
    DtypeRule(
        "norm linalg_vector_norm",
        "float64",
        _on_ascend("norm", Treatment.IN_FLOAT32, A5=Treatment.UNSUPPORTED),
    ),
    DtypeRule("native_layer_norm native_layer_norm_backward", "float64", _unsupported("float64")),
    DtypeRule("sort", "float64", _unsupported("sort")),
    DtypeRule("sort", _INTEGERS, _ai_cpu("sort", A5=Treatment.USUAL)),
    DtypeRule("topk", "bool", _refused("topk"), "Convert the operand with .int()."),
    DtypeRule("topk", "float64", _ai_cpu("topk")),
    DtypeRule(
        "upsample_bilinear2d upsample_bilinear2d_backward", "float64", _unsupported("bilinear")
    ),
    DtypeRule("index _unsafe_index", "complex64", _refused("complex_index"), _SPLIT_COMPLEX),
    DtypeRule(
        "repeat_interleave",
        "float64",
        _refused("repeat_interleave"),
        "Convert the operand with .float() first.",
    ),
    DtypeRule(f"{_ARITHMETIC} lt le gt ge _softmax", "float64", _ai_cpu("float64")),
    DtypeRule("cos", "float64", _ai_cpu("repeat_interleave")),
    DtypeRule(_KIN_OF_ARITHMETIC, "float64", _ai_cpu("kin")),
    DtypeRule("add", "int16 complex128", _ai_cpu("add")),
    DtypeRule("sub rsub", "int16", _ai_cpu("kin")),
    DtypeRule(_ARITHMETIC, "complex128", _ai_cpu("kin")),
    DtypeRule(
        _SUMS,
        "complex64",
        _on_ascend(
            "add",
            Treatment.AI_CORE,
            FIRST_TRAINING=Treatment.AI_CPU,
            FIRST_INFERENCE=Treatment.AI_CPU,
        ),
    ),
)
# For float64 and complex128 in an operator that no rule above covers on the chip.
OTHER_DOUBLES = DtypeRule(
    "", DOUBLES, Rule("refusals.unknown", ascend=Treatment.UNSUPPORTED, pytorch=Treatment.HOST)
)


@functools.cache
def rules_of(operator: str) -> tuple[DtypeRule, ...]:
    """The dtype rules that may apply to an operator. The first that fits a call decides."""
    return (*(rule for rule in DTYPE_RULES if operator in rule.operators.split()), OTHER_DOUBLES)


@functools.cache
def dtype_rule(operator: str, dtype: str, chip: Chip) -> DtypeRule | None:
    """The rule for `operator` in `dtype` on `chip`, or None if the call runs as usual."""
    fitting = (rule for rule in rules_of(operator) if dtype in rule.dtypes.split())
    return next((x for x in fitting if x.treatment.on(chip) is not Treatment.USUAL), None)


class HostRule(NamedTuple):
    """Why a device runs a call on its host, and whether it does so without a warning."""

    fact: str
    is_silent: bool


NO_KERNEL = HostRule("refusals.no_kernel", is_silent=False)
SCATTER_REDUCE = HostRule("refusals.scatter_reduce", is_silent=True)
FRACTIONAL_CORRECTION = HostRule("refusals.fractional_correction", is_silent=True)
# Whether `scatter_reduce` has a kernel for float32 sums with `include_self`.
SCATTERS_FLOAT32_SUMS = Rule(
    SCATTER_REDUCE.fact, ascend=True, pytorch=True, families={Family.A5: False}
)

_SPECIAL = """airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 chebyshev_polynomial_t
chebyshev_polynomial_u chebyshev_polynomial_v chebyshev_polynomial_w entr erfcx hermite_polynomial_h
hermite_polynomial_he i0e i1 i1e laguerre_polynomial_l legendre_polynomial_p log_ndtr
modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1 ndtri
scaled_modified_bessel_k0 scaled_modified_bessel_k1 shifted_chebyshev_polynomial_t
shifted_chebyshev_polynomial_u shifted_chebyshev_polynomial_v shifted_chebyshev_polynomial_w
spherical_bessel_j0 xlog1py zeta"""
_WITHOUT_KERNELS = """_fused_adam _fused_adagrad huber_loss huber_loss_backward multi_margin_loss
multi_margin_loss_backward fractional_max_pool2d fractional_max_pool2d_backward
fractional_max_pool3d fractional_max_pool3d_backward _int_mm

hypot fmax fmin copysign heaviside nextafter frexp lcm lgamma digamma polygamma igamma igammac i0

mode logcumsumexp _logcumsumexp index_reduce segment_reduce _segment_reduce_backward histogram
_histogramdd_bin_edges _histogramdd_from_bin_cts _histogramdd_from_bin_tensors nonzero_static

poisson binomial cauchy geometric log_normal _standard_gamma _standard_gamma_grad _sample_dirichlet
_dirichlet_grad

linalg_inv_ex _linalg_solve_ex _linalg_det linalg_eig _linalg_eigvals _linalg_eigh linalg_lu
linalg_lu_factor_ex linalg_lu_solve lu_unpack linalg_lstsq linalg_matrix_exp"""
# The operators that a device may send to its host. The silent rules depend on the arguments.
HOST_RULES = {
    **dict.fromkeys(_WITHOUT_KERNELS.split(), NO_KERNEL),
    **{f"special_{name}": NO_KERNEL for name in _SPECIAL.split()},
    "scatter_reduce": SCATTER_REDUCE,
    "var": FRACTIONAL_CORRECTION,
    "var_mean": FRACTIONAL_CORRECTION,
}
