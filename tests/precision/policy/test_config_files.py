import json

import jax
import numpy as np
import pytest

import npu_emu as ne

FILES = {
    "op_precision_mode": (
        "# fast\nGELU = 'high_performance'\nGelu=high_precision\n"
        "[ByNodeName]\nfc=enable_hi_float_32_execution\n",
        {
            "ByOpType": {"Gelu": "high_performance"},
            "ByNodeName": {"fc": "enable_hi_float_32_execution"},
        },
    ),
    "modify_mixlist": (
        '{\n"black-list": {"to-add": ["MatMulV2"]},\n"white-list": {"to-add": ["Exp"]}\n}\n',
        {"black-list": {"to-add": ["MatMul"]}, "white-list": {"to-add": ["Exp"]}},
    ),
    "keep_dtype": ("fc\nOpType::Gelu\n", ["fc", "OpType::Gelu"]),
    "customize_dtypes": (
        "fc::InputDtype:float16, float16,OutputDtype:float32\n"
        "OpType::Exp:InputDtype:float16,OutputDtype:float16\n",
        {
            "fc": {"InputDtype": ["float16", "float16"], "OutputDtype": "float32"},
            "OpType::Exp": {"InputDtype": "float16", "OutputDtype": "float16"},
        },
    ),
}
SAVED_AS = {
    "clean": lambda text: text,
    "commented": lambda text: text if "{" in text else "; a\n" + text.replace("\n", "  # b\n"),
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "loose": lambda text: "\n" + text.replace("\n", " \t\n\n  "),
}


def effect(**settings):
    nodes = [("MatMul", "fc"), ("MatMul", None), ("Gelu", None), ("Exp", None)]
    with ne.settings(precision_mode="allow_mix_precision", **settings):
        return [ne.explain(operator, name=name) for operator, name in nodes]


@pytest.fixture
def file(tmp_path):
    def write(text):
        path = tmp_path / "rules.cfg"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.mark.parametrize("style", SAVED_AS)
@pytest.mark.parametrize("setting", FILES)
def test_a_file_equals_its_python_form(setting, style, file):
    text, python_form = FILES[setting]
    assert (
        effect(**{setting: file(SAVED_AS[style](text))})
        == effect(**{setting: python_form})
        != effect()
    )


@pytest.mark.parametrize(
    ("changes", "colour"),
    [
        ({"white-list": {"to-add": ["Log"]}}, "white"),
        ({"black-list": {"to-remove": ["Log"]}}, "grey"),
        ({"black-list": {"to-remove": ["Log"]}, "white-list": {"to-add": ["Log"]}}, "white"),
        ({"gray-list": {"to-add": ["Log"]}}, "black"),
    ],
)
def test_moves_between_mix_lists(changes, colour):
    assert (
        colour
        in ne.explain("Log", precision_mode="allow_mix_precision", modify_mixlist=changes).reason
    )


@pytest.mark.parametrize(
    ("setting", "text", "message"),
    [
        ("modify_mixlist", "", "not JSON"),
        ("modify_mixlist", '{"black-list": {}, "black-list": {}}', "repeats"),
        ("modify_mixlist", "[]", "takes the keys"),
        ("modify_mixlist", '{"blacklist": {}}', "'black-list'.*'blacklist'"),
        ("modify_mixlist", '{"black-list": {"add": []}}', "'to-add'"),
        ("modify_mixlist", '{"black-list": {"to-add": "Exp"}}', "list of names"),
        (
            "modify_mixlist",
            '{"black-list": {"to-add": ["Exp"], "to-remove": ["Exp"]}}',
            "conflicting",
        ),
        (
            "modify_mixlist",
            json.dumps({f"{c}-list": {"to-add": ["Exp"]} for c in ("black", "white")}),
            "conflicting",
        ),
        ("modify_mixlist", '{"gray-list": {"to-remove": ["Exp"]}}', "conflicting"),
        ("op_precision_mode", "\nGelu high_performance", "line 2: expected"),
        ("customize_dtypes", "fc:float16", "line 1: expected"),
        ("customize_dtypes", "fc::InputDtype:float61", "line 1: Unknown dtype"),
        ("keep_dtype", "fc".encode("utf-16"), "not UTF-8"),
        pytest.param("keep_dtype", "x" * (2**20 + 1), "1 MiB", id="too-large"),
    ],
)
def test_bad_files(setting, text, message, file):
    with pytest.raises(ValueError, match=message):
        ne.configure(**{setting: file(text)})


@pytest.mark.parametrize("setting", FILES)
def test_a_missing_file(setting, tmp_path):
    with pytest.raises(FileNotFoundError, match=setting):
        ne.configure(**{setting: tmp_path / "none"})


@pytest.mark.parametrize(
    ("setting", "text", "message"),
    [
        ("op_precision_mode", "Gelu=high_perfomance", "Did you mean 'high_performance'"),
        ("op_precision_mode", "[Other]", "skipped"),
        ("op_precision_mode", "Gleu=high_performance", "Did you mean 'Gelu'"),
        ("keep_dtype", "Gelu", "OpType::Gelu"),
        ("keep_dtype", "optype:Div", "run as RealDiv"),
        ("modify_mixlist", '{"black-list": {"to-remove": ["MatMul"]}}', "it is white"),
    ],
)
def test_a_rule_with_no_effect_warns(setting, text, message, file):
    with pytest.warns(UserWarning, match=message):
        assert (
            ne.explain("Gelu", precision_mode="mixed_float16", **{setting: file(text)}).variant
            is None
        )


def test_a_node_keeps_its_name_in_both_passes_and_inside_transforms(run):
    def square(x, scope):
        with ne.node("block"), ne.node(scope):
            return jax.checkpoint(jax.jit(lambda x: ne.mul(x, x)))(x)

    x = np.float32(1 + 2**-12)
    with ne.settings(precision_mode="force_fp16", keep_dtype=["block/kept"]):
        assert run(jax.value_and_grad(lambda x: square(x, "kept")))(x) == (x * x, 2 * x)
        assert run(jax.value_and_grad(lambda x: square(x, "other")))(x) == (1, 2)
