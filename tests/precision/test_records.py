import copy

import npu_emu as ne
from precision.chips import CHIPS, INHERITANCES, Family
from precision.chips.kernels import BF16, FP16, FP16_TO_FP32, FP32, Inheritance
from precision.formats import BFLOAT16
from precision.modes import MixList
from precision.operators import RECORDS, SPELLINGS, TABLE
from precision.operators.table import PYTORCH_ONLY_AUTOCAST


def test_no_two_chips_answer_to_one_name():
    names = [x for chip in CHIPS for x in (chip.name, *chip.aliases, *(s.name for s in chip.socs))]
    assert len(set(names)) == len(names)


def test_each_chips_default_soc_is_one_of_its_own():
    for chip in CHIPS:
        assert chip.is_reference or chip.soc in [soc.name for soc in chip.socs]


def test_the_chips_of_a_family_agree_on_their_kernels():
    for chip in CHIPS:
        assert chip.inherits == INHERITANCES[chip.family]
        assert not chip.inherits or set(chip.inherits.lacks_operators) <= set(TABLE)


def test_no_operator_has_two_records():
    assert len(SPELLINGS) == sum(1 + len(row.versions) for row in RECORDS)
    groups = (*(row.pytorch for row in RECORDS), *PYTORCH_ONLY_AUTOCAST.values())
    names = [name for group in groups for name in group]
    assert len(set(names)) == len(names)


def test_a_family_starts_from_its_bases_kernels_and_lists(monkeypatch):
    changes = Inheritance(
        base=Family.A2, adds=(FP32,), lacks_formats=(BFLOAT16,), lacks_operators=("Erf",)
    )
    monkeypatch.setitem(INHERITANCES, Family.A5, changes)
    rows = {row.name: row.for_every_family() for row in RECORDS}
    assert rows["Exp"].kernels[Family.A2] == (FP16, BF16, FP32)
    assert rows["Exp"].kernels[Family.A5] == rows["AvgPool"].kernels[Family.A5] == (FP16, FP32)
    assert rows["BiasAddGrad"].kernels[Family.A5] == (FP16_TO_FP32, FP32)
    assert rows["Erf"].kernels[Family.A5] == ()
    assert rows["Log"].lists[Family.A5] is MixList.BLACK


def test_a_copy_of_a_chip_finds_its_kernels():
    chip = copy.deepcopy(ne.current_settings().hardware)
    assert TABLE["Exp"].kernels[chip.family] == (FP16, BF16, FP32)
