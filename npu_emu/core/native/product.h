// One matrix product, as the handler describes it to the kernel of an instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace npu_emu {

// `Type` and `Rounding` are numbered as in `native/library.py` and `native/cube.py`.
enum class Type : int32_t { kFloat32, kFloat16, kBfloat16, kFloat64 };
enum class Rounding : int32_t { kNearestEven, kNearestAway, kFloor, kCeil, kTrunc, kOdd };

// `precision/chips/accumulators.py` defines the arithmetic.
struct Accumulator {
  int32_t block;
  int32_t alignment_bits;  // Negative if terms are not aligned.
  Rounding rounding;
  int32_t result_bits;
  int32_t lanes;
};

// A batch of matrices. Strides count elements, and are 0 along an axis that is broadcast.
struct Matrices {
  void* data;
  Type type;
  int64_t item_stride, row_stride, column_stride;
  int32_t least_exponent;  // The exponent of the operand format's least normal value.
};

// result = start + left @ right, where `start` and `result` are float32.
struct Product {
  int64_t items, rows, depth, columns;
  Matrices left, right, start, result;
  Accumulator accumulator;
};

// The part of the result that one thread computes at a time.
struct Tile {
  int64_t item, row, column, rows, columns;
};

// Every method's panel size divides these, so that only the last tile has a partial panel.
constexpr int64_t kRowMultiple = 12, kColumnMultiple = 64;
constexpr int64_t kLongestPass = 128;  // How much of K is packed at once, unless a block is longer.

struct VectorUnit;

struct Kernel {
  const char* instruction_set;
  const VectorUnit* vector_unit;
  // `scratch` is aligned to 64 bytes, and has `ScratchBytes` for `pass`, a multiple of the block.
  void (*compute)(const Product&, const Tile&, int64_t pass, char* scratch);
};

extern const Kernel kPortable, kAvx2, kAvx512;

// The scratch holds the accumulators, then the left operand's rows, then one panel of the right.
// The functions are static so that no copy built for a newer processor can stand in for another.
static constexpr int64_t RoundUp(int64_t n, int64_t step) { return (n + step - 1) / step * step; }

static inline int64_t SumsBytes(const Tile& tile) {
  return tile.rows * RoundUp(tile.columns, kColumnMultiple) * sizeof(float);
}

// Not a power of two, so that rows do not compete for one set of the cache.
static constexpr int64_t RowPitch(int64_t pass) {
  return RoundUp(pass, kLongestPass) + 16;
}

static inline int64_t RowsBytes(const Tile& tile, int64_t pass) {
  return tile.rows * RowPitch(pass) * 2 * sizeof(double);
}

static inline int64_t ScratchBytes(const Tile& tile, int64_t pass) {
  return SumsBytes(tile) + RowsBytes(tile, pass) + pass * kColumnMultiple * 2 * sizeof(double);
}

}  // namespace npu_emu
