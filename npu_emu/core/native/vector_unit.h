// The loops over single values that NumPy lacks, or has only slow forms of.
#pragma once

#include <cstdint>

#include "product.h"

namespace npu_emu {

// The bits in which `round` reports what it found, as in `native/vector_unit.py`.
enum Finding : int32_t { kNotFinite = 1, kLostToZero = 2, kNearTie = 4 };

// A rounding to nearest. A float32 target may keep fewer than its 23 fraction bits, as HF32 does.
struct Narrowing {
  Type source, target;
  int32_t fraction_bits, ties_away;
  double margin;  // A float64 source's relative error. A tie that close gives `kNearTie`.
};

// Sums or products of adjacent pairs along the middle axis of [items, length, width].
struct Tree {
  Type carrier, format;
  int32_t multiplies, saturates;
  int64_t items, length, width;
};

// An array's extreme absolute values, as bit patterns, which are ordered as the values are.
struct Magnitudes {
  uint32_t least_above_zero, largest_finite, largest;
};

// These loops are defined by `core/machine/{step,ranges}.py` and `core/vector/reductions.py`.
struct VectorUnit {
  int32_t (*round)(const Narrowing&, const void* from, void* to, int64_t count);
  void (*widen)(Type, const uint16_t* from, float* to, int64_t count);
  Magnitudes (*scan)(Type, const void* from, int64_t count);
  // `scratch` has room for `TreeScratch` values.
  void (*reduce)(const Tree&, const void* from, void* to, float* scratch);
};

constexpr int64_t kTreeStrip = 256;  // How much of a tree's width is taken at a time.

static inline int64_t TreeScratch(const Tree& tree) {
  return (tree.length + 2) * (tree.width < kTreeStrip ? tree.width : kTreeStrip);
}

extern const VectorUnit kPortableVectorUnit, kAvx2VectorUnit, kAvx512VectorUnit;

}  // namespace npu_emu
