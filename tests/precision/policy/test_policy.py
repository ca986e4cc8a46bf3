import pytest

import npu_emu as ne

LETTER = {
    "float16": "h",
    "bfloat16": "b",
    "float32": "f",
    "hf32_11": "H",
    "hf32_10": "H",
    "hifloat8": "8",
    "tf32": "T",
}
DTYPE = {"h": "float16", "b": "bfloat16", "f": "float32"}


def kernel(operator, letter="f", **settings):
    """A lowering as the letters of its input and output formats, or "--" if it is refused."""
    try:
        lowering = ne.explain(operator, DTYPE[letter], **settings)
    except ne.UnsupportedOnChip:
        return "--"
    return LETTER[lowering.input.name] + LETTER[lowering.output.name]


# mode, operator, then the kernels for float32, float16 and bfloat16 operands on 910B
GRAPH = """
force_fp16                 MatMul   hh hh hh
force_fp16                 Log      hh hh hh
force_fp16                 NLLLoss  ff ff ff
force_fp32                 MatMul   hf hf hf
force_fp32                 Conv2D   ff ff ff
force_fp32                 Exp      ff ff ff
force_fp32                 AvgPool  hh hh hh
allow_fp32_to_fp16         MatMul   hh hh bb
allow_fp32_to_fp16         Exp      ff hh bb
allow_fp32_to_fp16         AvgPool  hh hh hh
allow_fp32_to_fp16         Conv2DBackpropFilter hf hf bf
allow_fp32_to_bf16         MatMul   ff hh bb
allow_fp32_to_bf16         AvgPool  -- hh --
must_keep_origin_dtype     MatMul   ff hh bb
must_keep_origin_dtype     NLLLoss  ff ff bb
must_keep_origin_dtype     MaxPool  ff hh ff
must_keep_origin_dtype     AvgPool  -- hh --
must_keep_origin_dtype     BiasAddGrad ff hf bf
allow_mix_precision        MatMul   hh hh hh
allow_mix_precision        RmsNorm  hh hh hh
allow_mix_precision        Log      ff hh bb
allow_mix_precision        Exp      ff hh bb
allow_mix_precision_bf16   MatMul   bb hh bb
allow_mix_precision_bf16   MaxPool  ff hh ff
allow_mix_precision_bf16   Log      ff hh bb
force_lowerprecision       Exp      hh hh bb
allow_fp32_to_lowprecision AvgPool  hh hh hh
"""


@pytest.mark.parametrize("row", GRAPH.strip().splitlines())
def test_the_compilers_decision_table(row):
    mode, operator, *expected = row.split()
    settings = {"precision_mode": mode, "execution": "graph", "conv_allow_hf32": False}
    assert [kernel(operator, letter, **settings) for letter in "fhb"] == expected


@pytest.mark.parametrize(
    ("mode", "operator", "expected"),
    [
        ("cube_hif8", "MatMul", "8f 8h 8b"),
        ("cube_hif8", "Exp", "ff hh bb"),
        ("mixed_hif8", "Conv2D", "8f 8h 8b"),
        ("mixed_hif8", "RmsNorm", "hh hh bb"),
    ],
)
def test_hifloat8_modes(mode, operator, expected):
    assert [
        kernel(operator, letter, chip="950", precision_mode=mode) for letter in "fhb"
    ] == expected.split()


@pytest.mark.parametrize(
    ("chip", "expected"),
    [
        ("910A", "-- hf hf -- --"),
        ("310P", "-- hf hf -- --"),
        ("910B", "ff Hf hh Hf ff"),
        ("950", "ff Hf hh Hf ff"),
    ],
)
def test_cube_math_type(chip, expected):
    assert [kernel("MatMul", chip=chip, cube_math_type=n) for n in range(5)] == expected.split()
    assert {kernel("MatMul", "h", chip=chip, cube_math_type=n) for n in range(5)} == {"hh"}
    assert {kernel("Conv2D", chip=chip, cube_math_type=n) for n in range(5)} == {
        kernel("Conv2D", chip=chip)
    }


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"chip": "910A"}, "hf hf hh hh"),
        ({"chip": "310P", "precision_mode": "origin"}, "-- -- -- --"),
        ({"chip": "910A", "execution": "graph"}, "hh hh hh hh"),
        ({}, "ff Hf Hf Hf"),
        ({"precision_mode": "allow_fp32_to_fp16"}, "hh Hf Hf Hf"),
        ({"precision_mode": "allow_fp32_to_fp16", "conv_allow_hf32": False}, "hh hh hh hh"),
        ({"matmul_allow_hf32": True, "execution": "graph"}, "Hf Hf Hf Hf"),
        ({"chip": "cpu", "precision_mode": "force_fp16", "matmul_allow_hf32": True}, "ff ff ff ff"),
        ({"chip": "gpu"}, "ff Tf Tf Tf"),
        ({"chip": "gpu", "matmul_allow_hf32": True, "conv_allow_hf32": False}, "Tf ff ff ff"),
    ],
)
def test_float32_on_the_cube(settings, expected):
    operators = ("MatMul", "Conv2D", "Conv3D", "Conv2DTranspose")
    assert [kernel(operator, **settings) for operator in operators] == expected.split()


def test_use_fp16_casts_bfloat16_for_convolution_alone():
    settings = {"precision_mode": "allow_fp32_to_fp16", "conv_allow_hf32": False}
    assert [kernel(operator, "b", **settings) for operator in ("MatMul", "Conv2D")] == ["bb", "hh"]


def test_first_generation_gaps():
    operators = (
        "MaxPool",
        "Sort",
        "AvgPool",
        "NLLLoss",
        "RmsNorm",
        "GeluV2",
        "FlashAttentionScore",
    )
    assert [kernel(name, chip="910A") for name in operators] == [
        "hh",
        "hh",
        "hh",
        "ff",
        "--",
        "--",
        "--",
    ]
    assert [kernel(name, chip="310P") for name in operators] == [
        "hh",
        "hh",
        "hh",
        "--",
        "ff",
        "--",
        "--",
    ]


def test_eager_average_pooling_keeps_float32():
    assert [kernel("AvgPool", letter) for letter in "fhb"] == ["ff", "hh", "bb"]


def test_mix_lists_differ_by_chip():
    settings = {"precision_mode": "allow_mix_precision"}
    assert kernel("Conv3DBackpropFilter", chip="910A", **settings) == "--"
    assert kernel("Conv3DBackpropFilter", chip="310P", **settings) == "hf"


def test_overrides_outrank_the_mode_and_each_other():
    settings = {
        "precision_mode": "force_fp16",
        "keep_dtype": ["OpType::Exp", "OpType::AvgPool", "head"],
    }
    assert [kernel(name, **settings) for name in ("Exp", "Log", "AvgPool")] == ["ff", "hh", "hh"]
    assert kernel("Log", name="head", **settings) == "ff"
    settings["customize_dtypes"] = [
        "OpType::Exp:InputDtype:bfloat16,OutputDtype:bfloat16",
        "head::InputDtype:float16,OutputDtype:float16",
    ]
    assert [kernel("Exp", name=name, **settings) for name in ("body", "head")] == ["bb", "hh"]
    assert (
        kernel("Exp", customize_dtypes=["OpType::Exp:InputDtype:float16,OutputDtype:float32"])
        == "--"
    )
    assert kernel("AvgPool", keep_dtype=["OpType::AvgPool"]) == "--"


def test_hf32_priorities():
    on, off = "enable_hi_float_32_execution", "enable_float_32_execution"
    rules = {"ByOpType": {"MatMul": on, "Conv2D": off}, "ByNodeName": {"fc": on}}
    with ne.settings(op_precision_mode=rules):
        assert [kernel("MatMul"), kernel("Conv2D"), kernel("Conv3D")] == ["Hf", "ff", "Hf"]
        assert (
            kernel("MatMul", matmul_allow_hf32=False) == kernel("MatMul", allow_hf32=False) == "ff"
        )
        assert kernel("MatMul", matmul_allow_hf32=False, name="fc") == "Hf"


@pytest.mark.parametrize(
    ("settings", "fast"),
    [
        ({}, []),
        ({"impl_mode": "high_performance"}, ["LogSoftmaxV2"]),
        ({"impl_mode": "high_performance_for_all"}, ["Gelu", "Tanh", "LogSoftmaxV2"]),
        ({"impl_mode": "high_performance", "optypelist_for_implmode": "Gelu, Pooling"}, ["Gelu"]),
        (
            {
                "impl_mode": "high_performance_for_all",
                "op_precision_mode": {"Tanh": "high_performance"},
            },
            ["Tanh"],
        ),
        ({"impl_mode": "high_performance_for_all", "chip": "cpu"}, []),
    ],
)
def test_which_operators_an_implementation_mode_reaches(settings, fast):
    operators = ("Gelu", "Tanh", "LogSoftmaxV2")
    assert [name for name in operators if ne.explain(name, **settings).variant] == fast


def test_a_refusal_names_the_operator_dtype_chip_and_setting():
    with pytest.raises(ne.UnsupportedOnChip, match=r"MatMul.*float32.*910A.*precision_mode"):
        ne.explain("MatMul", chip="910A", precision_mode="must_keep_origin_dtype")


def test_explain_gives_formats_reason_and_grades():
    lowering = ne.explain("matmul", "float32", chip="950", allow_hf32=True)
    for text in (str(lowering), lowering._repr_html_()):
        for part in ("hf32_10", "nearest_away", "USE_HF32", "documented", "assumed"):
            assert part in text
    with pytest.raises(ValueError, match="Did you mean 'LayerNorm'"):
        ne.explain("LayrNorm")
