"""`Matmul`: a core's piece of a product, tile by tile."""

import dataclasses
import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from npu_emu.asc import arithmetic
from npu_emu.asc.adv.config import MatmulConfig
from npu_emu.asc.adv.tiling import TCubeTiling
from npu_emu.asc.compute.cube import accumulator_type
from npu_emu.asc.copies import accumulator
from npu_emu.asc.faults import not_emulated
from npu_emu.asc.hardware import cores
from npu_emu.asc.hardware.cores import Instruction
from npu_emu.asc.hardware.memory import Host
from npu_emu.asc.kernels.syntax import Tiles
from npu_emu.asc.lacking import refusing
from npu_emu.asc.memory import paths
from npu_emu.asc.memory.tensors import BaseTensor
from npu_emu.asc.values import dtypes
from npu_emu.asc.values.dtypes import DataType
from npu_emu.asc.values.enums import CubeFormat, LayoutMode
from npu_emu.core.layouts import FRACTAL, nz_offsets
from precision.chips.memories import Buffer, round_up

_ATOMICS = ("", "add", "max", "min")


@dataclasses.dataclass(frozen=True)
class MatmulType:
    """An operand's position, format and type.

    >>> asc.adv.MatmulType(asc.TPosition.GM, asc.CubeFormat.ND, asc.half).is_trans
    False
    """

    position: Any
    format: Any
    dtype: DataType
    is_trans: bool = False
    layout: Any = LayoutMode.NONE

    def __post_init__(self) -> None:
        if self.format not in (CubeFormat.ND, CubeFormat.NZ) or self.layout != LayoutMode.NONE:
            raise not_emulated("Matmul operands other than plain ND and NZ")

    @property
    def _summary(self) -> str:
        buffer = cores.current().design.buffer(self.position.name)
        return f"{self.dtype} {CubeFormat(self.format).name} in {buffer}"

    def offsets(self, rows: range, columns: range, height: int, width: int, strip: int) -> Host:
        """Where a part of a matrix lies. As NZ, its columns are in strips."""
        if self.format == CubeFormat.ND:
            return np.add.outer(np.array(rows) * width, np.array(columns))
        whole = nz_offsets(rows.stop, columns.stop, strip, round_up(height, FRACTAL) * strip, strip)
        return whole[rows.start :, columns.start :]


class _Tile(NamedTuple):
    rows: range
    columns: range
    sums: Host


class Matmul:
    """`c = a @ b + bias`, with the bits of `ne.matmul`. Every call has ended when it returns.

    >>> @asc.jit(matmul_cube_only=True)
    ... def kernel(a, b, c, tiling):
    ...     tensors = asc.GlobalTensor(), asc.GlobalTensor(), asc.GlobalTensor()
    ...     for tensor, address in zip(tensors, (a, b, c)):
    ...         tensor.set_global_buffer(address)
    ...     kind = asc.adv.MatmulType(asc.TPosition.GM, asc.CubeFormat.ND, asc.half)
    ...     mm = asc.adv.Matmul(kind, kind, kind)
    ...     asc.adv.register_matmul(asc.TPipe(), asc.get_sys_workspace(), mm, tiling)
    ...     mm.set_tensor_a(tensors[0]); mm.set_tensor_b(tensors[1]); mm.iterate_all(tensors[2])
    >>> host = asc.lib.host.MatmulApiTiling(); _ = host.set_shape(1, 1, 2)
    >>> _ = host.get_tiling(tiling := asc.adv.TCubeTiling())
    >>> kernel[1](np.float16([1, 2]), np.float16([3, 4]), c := np.float16([0]), tiling); c.item()
    11.0
    """

    def __init__(
        self,
        a: MatmulType,
        b: MatmulType,
        c: MatmulType,
        bias: MatmulType | None = None,
        matmul_config: MatmulConfig | None = None,
    ) -> None:
        self._config = matmul_config or MatmulConfig()
        self._types = {"a": a, "b": b, "c": c, "bias": bias or c}
        self._tensors: dict[str, tuple[BaseTensor, bool]] = {}
        self._is_registered = False
        self._tiling: dict[str, int] = {}
        self._hf32, self._words = (False, False), None  # type: tuple[bool, bool], Any
        self._tiles: Iterator[tuple[range, range]] | None = None
        self._tile: _Tile | None = None
        self._loop: Tiles | None = None

    def __getattr__(self, name: str) -> Any:
        refusing("asc.adv.Matmul", lambda: dir(Matmul))(name)

    def init(self, cube_tiling: TCubeTiling, pipe: Any = None) -> None:
        """Take a tiling."""
        self._tiling = {name: int(getattr(cube_tiling, name)) for name in TCubeTiling.FIELDS}
        self._tiling["k_c"] = 0
        core = cores.current()
        if (wanted := self._tiling["used_core_num"]) > len(core.launch.cores):
            problem = f"the tiling is for {wanted} cores, and {len(core.launch.cores)} run"
            core.warn("bad parameter", problem)
        for role, told in cube_tiling._operands.items():
            own = self._types[role]
            is_unused = role == "bias" and not self._tiling["is_bias"]
            # A kernel's is_trans only allows transposing, so it may be set where the host's is not.
            if not is_unused and (told._summary != own._summary or told.is_trans > own.is_trans):
                tiled = told._summary + ", transposed" * told.is_trans
                problem = f"the host tiled it as {tiled}, and the kernel has {own._summary}"
                core.warn("bad parameter", problem, f"Matmul's {role}")

    def _need(self, switch: str) -> None:
        cores.current().require(getattr(self._config, switch), f"MatmulConfig has {switch} off")

    def _change(self, **sizes: Any) -> None:
        self._tiling |= {name: n for name, x in sizes.items() if (n := operator.index(x)) != -1}
        self._tiles = None

    def set_org_shape(
        self, org_m: Any, org_n: Any, org_ka: Any, org_kb: Any = -1, org_kc: Any = 0
    ) -> None:
        """The whole matrices' sizes, which rows are addressed by."""
        self._need("enable_set_org_shape")
        self._change(
            m=org_m, n=org_n, k_a=org_ka, k_b=org_ka if org_kb == -1 else org_kb, k_c=org_kc
        )

    def set_tail(self, tail_m: Any = -1, tail_n: Any = -1, tail_k: Any = -1) -> None:
        """This core's sizes. -1 keeps one."""
        self._need("enable_set_tail")
        self._change(single_core_m=tail_m, single_core_n=tail_n, single_core_k=tail_k)

    def set_single_shape(self, single_m: Any, single_n: Any, single_k: Any) -> None:
        """As `set_tail`."""
        self._change(single_core_m=single_m, single_core_n=single_n, single_core_k=single_k)

    def _give(self, role: str, tensor: BaseTensor, transpose: Any = False) -> None:
        self._check(role, tensor)
        is_allowed = not transpose or self._types[role].is_trans
        cores.current().require(
            is_allowed, f"to be transposed, {role} needs is_trans", tensor._name
        )
        self._tensors[role], self._tiles = (tensor, bool(transpose)), None

    def _check(self, role: str, tensor: BaseTensor) -> None:
        core, kind = cores.current(), self._types[role]
        buffer = core.design.buffer(kind.position.name)
        is_same = (tensor.dtype, tensor._buffer) == (kind.dtype, buffer)
        core.require(is_same, f"{role} was declared as {kind.dtype} in {buffer}", tensor._name)
        paths.check_link(core, tensor)
        tensor._aligned("Matmul")

    def set_tensor_a(self, tensor: BaseTensor, transpose: Any = False) -> None:
        """The start of this core's rows of A."""
        self._give("a", tensor, transpose)

    def set_tensor_b(self, tensor: BaseTensor, transpose: Any = False) -> None:
        """The start of this core's columns of B."""
        self._give("b", tensor, transpose)

    def set_bias(self, tensor: BaseTensor) -> None:
        """The start of this core's columns of the bias."""
        self._need("enable_set_bias")
        self._give("bias", tensor)

    def disable_bias(self) -> None:
        """Go on without one."""
        self._tensors.pop("bias", None)

    def set_hf32(self, enable_hf32: Any = False, trans_mode: Any = 0) -> None:
        """Round float32 operands to HF32: ties to even, or with `trans_mode=1` as `ne.matmul`."""
        self._hf32 = bool(enable_hf32), bool(trans_mode)

    def set_quant_scalar(self, quant_scalar: Any) -> None:
        """One scale word for a quantised result."""
        self._need("enable_quant_vector")
        self._words = np.array([operator.index(quant_scalar) % 2**64], np.uint64)

    def set_quant_vector(self, quant_vector: BaseTensor) -> None:
        """A uint64 scale word for each of this core's columns."""
        self._need("enable_quant_vector")
        self._words = quant_vector

    def set_workspace(self, addr: Any, size: Any = 0) -> None:
        """No call is asynchronous here, so none is needed."""

    def _issue(self, name: str, tensor: BaseTensor | None = None) -> Instruction:
        """The library waits for the core's stores and vector work, and the core for the library."""
        core = cores.current()
        for pipe in ("V", "MTE3", "M"):
            core.wait("M", core.signal(pipe))
        instruction = core.issue(f"Matmul.{name}", "M")
        core.wait("S", {"M": instruction.number})
        return instruction

    def _operand(self, instruction: Instruction, role: str, rows: range, columns: range) -> Host:
        (tensor, transposed), t = self._tensors[role], self._tiling
        sizes = (t["m"], t["k_a"]) if role == "a" else (t["k_b"], t["n"])
        parts = (columns, rows, *sizes[::-1]) if transposed else (rows, columns, *sizes)
        values = tensor._read(instruction, self._types[role].offsets(*parts, tensor._per_block))
        return values.T if transposed else values

    def _bias(self, instruction: Instruction, columns: range) -> Host:
        core, (bias, _), operand = cores.current(), self._tensors["bias"], self._types["a"].dtype
        kinds = (dtypes.float32, dtypes.half, operand) if operand.is_float() else (dtypes.int32,)
        problem = f"products of {operand} cannot take a bias of {bias.dtype}"
        core.require(bias.dtype in kinds, problem, bias._name)
        if not self._tiling["is_bias"]:
            core.warn("bad parameter", "the tiling has no bias. Call enable_bias", bias._name)
        return bias._read(instruction, np.array(columns))

    def _advance(self, accumulates: bool = False) -> bool:
        core, t = cores.current(), self._tiling
        is_ready = self._is_registered and t and {"a", "b"} <= self._tensors.keys()
        core.require(is_ready, "Matmul needs register_matmul, a tiling, and both its tensors")
        if self._tiles is None:
            sizes = [t[f"{what}_{axis}"] for axis in "mn" for what in ("single_core", "base")]
            core.require(
                min(*sizes, t["single_core_k"]) > 0, f"a tiling has a size below 1: {sizes}"
            )
            down, across = _spans(*sizes[:2]), _spans(*sizes[2:])
            is_single = len(down) * len(across) == 1
            core.require(is_single or not accumulates, "en_partial_sum needs a single tile")
            m_first = ((rows, columns) for columns in across for rows in down)
            self._tiles = itertools.product(down, across) if t["iterate_order"] == 1 else m_first
        if (tile := next(self._tiles, None)) is None:
            self._tiles = None
            return False

        (rows, columns), depth, instruction = (
            tile,
            range(t["single_core_k"]),
            self._issue("iterate"),
        )
        a, b = (
            self._operand(instruction, "a", rows, depth),
            self._operand(instruction, "b", depth, columns),
        )
        start = np.zeros((len(rows), len(columns)), accumulator_type(self._types["a"].dtype).numpy)
        if accumulates and self._tile:
            start = self._tile.sums
        elif "bias" in self._tensors:
            start[:] = self._bias(instruction, columns)
        self._tile = _Tile(rows, columns, arithmetic.product(a, b, start, *self._hf32))
        return True

    def iterate(self, en_partial_sum: Any = False, sync: Any = True) -> Tiles:
        """`with mm.iterate() as count:` runs its block once for each tile."""
        self._loop = Tiles(lambda: self._advance(bool(en_partial_sum)))
        return self._loop

    def get_tensor_c(
        self,
        tensor: BaseTensor,
        en_atomic: Any = 0,
        en_sequential_write: Any = False,
        sync: Any = True,
    ) -> None:
        """Store the tile in its place, or with `en_sequential_write` packed at the start."""
        core, t = cores.current(), self._tiling
        is_stale = self._loop is not None and not self._loop.is_used
        core.require(not is_stale, "iterate() computes nothing outside a `with` or a condition")
        core.require(self._tile, "get_tensor_c needs an iterate before it")
        assert self._tile
        self._check("c", tensor)
        (rows, columns, sums), instruction, words = (
            self._tile,
            self._issue("get_tensor_c"),
            self._words,
        )
        if isinstance(words, BaseTensor):
            words = words._as(dtypes.uint64)._read(instruction, np.array(columns))
        mode = accumulator.mode_between(DataType(sums.dtype.name), tensor.dtype)
        if words is not None and not accumulator.takes_scale(mode):
            problem = f"no scale applies between {sums.dtype} and {tensor.dtype}, so it is unused"
            core.warn("bad parameter", problem, tensor._name)
        values = accumulator.converted(sums, tensor, mode, False, words)

        height, width = t["m"], t["k_c"] or t["n"]
        if en_sequential_write:
            (height, width), rows, columns = sums.shape, range(len(rows)), range(len(columns))
        elif tensor._buffer is not Buffer.GM:
            height, width = t["single_core_m"], t["k_c"] or t["single_core_n"]
        to = self._types["c"].offsets(rows, columns, height, width, max(FRACTAL, tensor._per_block))
        core.require(0 <= en_atomic < len(_ATOMICS), f"en_atomic is {en_atomic}, and 3 at most")
        is_elsewhere = core.kind == "vector" and core.design.is_split  # On the cube core.
        atomic = _ATOMICS[en_atomic] or ("" if is_elsewhere else None)
        paths.store(instruction, tensor, to, values, atomic=atomic)

    def iterate_all(
        self,
        tensor: BaseTensor,
        en_atomic: Any = 0,
        sync: Any = True,
        en_sequential_write: Any = False,
        wait_iterate_all: Any = False,
        fake_msg: Any = False,
    ) -> None:
        """Compute and store all of this core's piece."""
        if en_sequential_write or fake_msg:
            raise not_emulated("iterate_all with en_sequential_write or fake_msg")
        self._tiles = self._loop = None
        while self._advance():
            self.get_tensor_c(tensor, en_atomic)

    def wait_iterate_all(self) -> None:
        """It has ended already."""

    def end(self) -> None:
        """Forget the tile that was last computed."""
        self._tiles = self._tile = None


def _spans(length: int, step: int) -> list[range]:
    return [range(start, min(start + step, length)) for start in range(0, length, step)]


def register_matmul(
    pipe: Any, workspace: Any, matmul: Matmul, tiling: TCubeTiling | None = None
) -> None:
    """Make a `Matmul` ready. A kernel that calls this runs on two vector cores for each cube core.

    >>> @asc.jit
    ... def kernel():
    ...     kind = asc.adv.MatmulType(asc.TPosition.GM, asc.CubeFormat.ND, asc.half)
    ...     mm = asc.adv.Matmul(kind, kind, kind)
    ...     asc.adv.register_matmul(asc.TPipe(), asc.get_sys_workspace(), mm)
    ...     print(asc.get_block_idx(), asc.get_block_num())
    >>> kernel[1]()
    0 1
    1 1
    """
    core = cores.current()
    if not core.launch.expects_matmul:  # The cores have been chosen without it.
        raise not_emulated("register_matmul in a function that the kernel does not reach by name")
    core.has_matmul = matmul._is_registered = True
    if tiling is not None:
        matmul.init(tiling)
