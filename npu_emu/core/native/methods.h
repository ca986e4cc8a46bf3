// The arithmetic: four ways to take some rows of accumulators through a stretch of K.
//
// A method has a panel of `kColumns` columns, and keeps up to `kRows` rows of it in registers.
// Operands are packed as `Element`s. With two `kPlanes`, each comes with its unit: the power of two
// of its exponent, or 0 for a zero. All four give the same bits wherever they apply.
//
// Products of float32 values are exact in float64, so the compiler may fuse them with additions.
#pragma once

#include "product.h"
#include "vectors.h"

namespace npu_emu {
namespace {

// Some rows of the left operand, and a panel of the right. Each plane follows the one before.
template <class Element>
struct Panels {
  const Element* left;  // [row][plane][pitch]
  int64_t pitch;
  const Element* right;  // [k][plane][column]
  int64_t depth;
};

// `Blocks`, `Chain` and `TensorCore` take passes of the usual length, so their row pitch is fixed.
constexpr int64_t kPitch = RowPitch(kLongestPass);

// For accumulators that round to nearest even and do not align. Each block is summed in float64.
struct Blocks {
  using Element = double;
  static constexpr int kVectors = kRegisters / 8, kPlanes = 1;
  static constexpr int kRows = 6, kColumns = kVectors * kDoubles;

  template <int kCount>
  NOINLINE static void Run(const Accumulator& how, Panels<double> in, float* sums) {
    for (int64_t first = 0; first < in.depth; first += how.block) {
      sums = Unrelated(sums);
      const int64_t end = first + how.block < in.depth ? first + how.block : in.depth;
      Doubles block[kCount][kVectors];
      auto step = [&](int64_t k, auto add) __attribute__((always_inline)) {
        Doubles right[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v)
          right[v] = LoadOnce<Doubles>(in.right + k * kColumns + v * kDoubles);
        UNROLL for (int r = 0; r < kCount; ++r) {
          const Doubles left = Broadcast<Doubles>(in.left[r * kPitch + k]);
          UNROLL for (int v = 0; v < kVectors; ++v) add(block[r][v], left * right[v]);
        }
      };
      step(first, [](Doubles& sum, Doubles product) { sum = product; });
      for (int64_t k = first + 1; k < end; ++k)
        step(k, [](Doubles& sum, Doubles product) { sum += product; });
      UNROLL for (int r = 0; r < kCount; ++r) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          float* sum = sums + r * kColumns + v * kDoubles;
          Store(sum, Narrow(Widen(Load<FewFloats>(sum)) + block[r][v]));
        }
      }
    }
  }
};

// For unaligned, nearest-even accumulators with blocks of one: a chain of fused multiply-adds.
struct Chain {
  using Element = float;
  static constexpr int kVectors = kRegisters / 8, kPlanes = 1;
  static constexpr int kRows = 6, kColumns = kVectors * kFloats;

  template <int kCount>
  NOINLINE static void Run(const Accumulator&, Panels<float> in, float* sums) {
    Floats chain[kCount][kVectors];
    UNROLL for (int r = 0; r < kCount; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v)
        chain[r][v] = Load<Floats>(sums + r * kColumns + v * kFloats);
    }
    for (int64_t k = 0; k < in.depth; ++k) {
      Floats right[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v)
        right[v] = LoadOnce<Floats>(in.right + k * kColumns + v * kFloats);
      UNROLL for (int r = 0; r < kCount; ++r) {
        const Floats left = Broadcast<Floats>(in.left[r * kPitch + k]);
        UNROLL for (int v = 0; v < kVectors; ++v)
          chain[r][v] = MultiplyAdd(left, right[v], chain[r][v]);
      }
    }
    UNROLL for (int r = 0; r < kCount; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v)
        Store(sums + r * kColumns + v * kFloats, chain[r][v]);
    }
  }
};

// Alignment and truncation, as in a tensor core, in float32 and int32. It needs "modest" values,
// which are those that `IsImmodestOperand` and `IsImmodestSum` do not mark.
struct TensorCore {
  using Element = float;
  static constexpr int kVectors = kRegisters / 16, kPlanes = 2;
  static constexpr int kRows = kRegisters / 16 + 2, kColumns = kVectors * kFloats;

  // A cut product is below 2^(alignment_bits + 2), and a block's sum must fit an int32.
  static bool Suits(const Accumulator& how) {
    return how.alignment_bits >= 0 && how.rounding == Rounding::kTrunc &&
           int64_t{how.block} << (how.alignment_bits + 2) <= int64_t{1} << 31;
  }

  // Marks operands of an extreme size or with over 12 bits. Others multiply exactly in float32.
  static INLINE Ints IsImmodestOperand(Floats x) {
    return IsOutside(x, 0x1p-40f, 0x1p40f) | (BitCast<Ints>(x) & 0xfff);
  }

  // Marks sums so small or large that one pass over K could reach a subnormal or Inf.
  static INLINE Ints IsImmodestSum(Floats x) { return IsOutside(x, 0x1p-80f, 0x1p100f); }

  template <int kCount>
  NOINLINE static void Run(const Accumulator& how, Panels<float> in, float* sums) {
    const int64_t kept = -(int64_t{1} << (52 - how.result_bits));
    for (int64_t first = 0; first < in.depth; first += how.block) {
      sums = Unrelated(sums);
      const int64_t end = first + how.block < in.depth ? first + how.block : in.depth;
      auto each_product = [&](int plane, auto use) __attribute__((always_inline)) {
        for (int64_t k = first; k < end; ++k) {
          Floats right[kVectors];
          UNROLL for (int v = 0; v < kVectors; ++v)
            right[v] = LoadOnce<Floats>(in.right + (2 * k + plane) * kColumns + v * kFloats);
          UNROLL for (int r = 0; r < kCount; ++r) {
            const Floats left = Broadcast<Floats>(in.left[(2 * r + plane) * kPitch + k]);
            UNROLL for (int v = 0; v < kVectors; ++v) use(r * kVectors + v, left * right[v]);
          }
        }
      };

      // First the largest unit, 2^E, and then 2^(n - E). Below 2^-96, nothing would be cut anyway.
      Floats scale[kCount * kVectors];
      Ints total[kCount * kVectors];
      UNROLL for (int i = 0; i < kCount * kVectors; ++i) {
        const Floats unit = BitCast<Floats>(Load<Ints>(sums + i * kFloats) & 0x7f800000);
        scale[i] = Max(unit, Broadcast<Floats>(0x1p-96f));
        total[i] = Ints{};
      }
      each_product(1, [&](int i, Floats unit) { scale[i] = Max(scale[i], unit); });
      UNROLL for (int i = 0; i < kCount * kVectors; ++i)
        scale[i] = Inverse(scale[i], how.alignment_bits);
      each_product(0, [&](int i, Floats product) { total[i] += Cut(product * scale[i]); });

      sums = Unrelated(sums);
      UNROLL for (int i = 0; i < kCount * kVectors; ++i) {
        // With the accumulator, the sum may not fit an int32.
        const Halves a = Widen(total[i]);
        const Halves b = Widen(Cut(Load<Floats>(sums + i * kFloats) * scale[i]));
        const Halves sum = {Truncate(a.low + b.low, kept), Truncate(a.high + b.high, kept)};
        Store(sums + i * kFloats, Narrow(sum) * Inverse(scale[i], 0));
      }
    }
  }

 private:
  static INLINE Ints IsOutside(Floats x, float least, float most) {
    const Ints size = BitCast<Ints>(x) & 0x7fffffff;
    return (size != 0) & ((size < BitCast<int32_t>(least)) | (size > BitCast<int32_t>(most)));
  }

  // 2^shift / x, for a power of two.
  static INLINE Floats Inverse(Floats x, int shift) {
    return BitCast<Floats>((uint32_t(254 + shift) << 23) - BitCast<Vector<uint32_t>>(x));
  }

  static INLINE Doubles Truncate(Doubles x, int64_t kept) {
    return BitCast<Doubles>(BitCast<Longs>(x) & kept);
  }

  static INLINE Ints Cut(Floats x) { return __builtin_convertvector(x, Ints); }
};

// The slow method, in float64, which suits any accumulator and any values.
struct General {
  using Element = double;
  static constexpr int kPlanes = 2, kRows = 2, kColumns = 2 * kDoubles;

  template <int kCount>
  static void Run(const Accumulator& how, Panels<double> in, float* sums) {
    for (int64_t first = 0; first < in.depth; first += how.block) {
      const int64_t count = first + how.block < in.depth ? how.block : in.depth - first;
      for (int r = 0; r < kCount; ++r) {
        for (int column = 0; column < kColumns; column += kDoubles) {
          const Terms terms = {in.left + 2 * r * in.pitch + first, in.pitch,
                               in.right + 2 * first * kColumns + column, count};
          float* sum = sums + r * kColumns + column;
          const Doubles before = Widen(Load<FewFloats>(sum));
          Store(sum, Narrow(how.alignment_bits >= 0 ? Aligned(how, terms, before)
                            : how.lanes > 1         ? InLanes(how, terms, before)
                                                    : InFloat64(how, terms, before)));
        }
      }
    }
  }

 private:
  // One block's products, for one row and one vector of columns.
  struct Terms {
    const double* left;
    int64_t pitch;
    const double* right;
    int64_t count;

    INLINE Doubles Value(int64_t k) const {
      return left[k] * Load<Doubles>(right + 2 * k * kColumns);
    }
    INLINE Doubles Unit(int64_t k) const {
      return left[pitch + k] * Load<Doubles>(right + (2 * k + 1) * kColumns);
    }
  };

  static Doubles InFloat64(const Accumulator& how, const Terms& terms, Doubles before) {
    Doubles sum = terms.Value(0);
    for (int64_t k = 1; k < terms.count; ++k) sum += terms.Value(k);
    const bool is_exact = how.block == 1 || how.rounding != Rounding::kNearestEven;
    return Round(how, is_exact ? SumToOdd(before, sum) : before + sum);
  }

  static Doubles InLanes(const Accumulator& how, const Terms& terms, Doubles before) {
    Doubles sum = {};
    for (int64_t lane = 0; lane < how.lanes; ++lane) {
      Doubles chain = {};
      for (int64_t k = lane; k < terms.count; k += how.lanes)
        chain = Round(how, SumToOdd(chain, terms.Value(k)));
      sum = lane ? Round(how, SumToOdd(sum, chain)) : chain;
    }
    return Round(how, SumToOdd(before, sum));
  }

  static Doubles Aligned(const Accumulator& how, const Terms& terms, Doubles before) {
    // The floor keeps the scale finite where every term is zero.
    Doubles top = before == 0 ? Broadcast<Doubles>(0x1p-900) : UnitOf(before);
    for (int64_t k = 0; k < terms.count; ++k) top = Max(top, terms.Unit(k));
    const Doubles scale = Inverse(top, how.alignment_bits);
    Doubles sum = 0.0 + Cut(before * scale);
    for (int64_t k = 0; k < terms.count; ++k) sum += Cut(terms.Value(k) * scale);
    return Round(how, sum * Inverse(scale, 0));
  }

  static INLINE Doubles Size(Doubles x) { return BitCast<Doubles>(BitCast<Longs>(x) & INT64_MAX); }

  static INLINE Doubles WithSignOf(Doubles x, Doubles size) {
    return BitCast<Doubles>((BitCast<Longs>(x) & INT64_MIN) | BitCast<Longs>(size));
  }

  // 2^(the exponent of x), with that exponent clamped to [-126, 128].
  static INLINE Doubles UnitOf(Doubles x) {
    const Doubles unit = BitCast<Doubles>(BitCast<Longs>(x) & 0x7ff0000000000000);
    return unit < 0x1p128 ? Max(unit, Broadcast<Doubles>(0x1p-126)) : Broadcast<Doubles>(0x1p128);
  }

  // 2^shift / x, for a power of two.
  static INLINE Doubles Inverse(Doubles x, int shift) {
    return BitCast<Doubles>((uint64_t(2046 + shift) << 52) - BitCast<Vector<uint64_t>>(x));
  }

  // The nearest whole number, for a size below 2^52. A larger one stays about as large.
  static INLINE Doubles Nearest(Doubles size) { return (size + 0x1p52) - 0x1p52; }

  static INLINE Doubles Cut(Doubles x) {
#if defined(__AVX512F__)
    return _mm512_roundscale_pd(x, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
#else
    const Doubles size = Size(x), nearest = Nearest(size);
    return WithSignOf(x, nearest > size ? nearest - 1 : nearest);
#endif
  }

  // a + b, rounded to odd, so that rounding it again gives the exact sum's result.
  static INLINE Doubles SumToOdd(Doubles a, Doubles b) {
    const Doubles sum = a + b, share = sum - a, error = (a - (sum - share)) + (b - share);
    const auto bits = BitCast<Vector<uint64_t>>(sum);
    const auto truncated = bits - ((bits ^ BitCast<Vector<uint64_t>>(error)) >> 63);
    return Size(error) > 0 ? BitCast<Doubles>(truncated | 1) : sum;  // An Inf sum's error is NaN.
  }

  static INLINE Doubles Round(const Accumulator& how, Doubles x) {
    const Doubles scale = Inverse(UnitOf(x), how.result_bits);
    const Doubles size = Size(x) * scale, down = Cut(size), up = down < size ? down + 1 : down;
    Doubles whole = down;
    switch (how.rounding) {
      case Rounding::kNearestEven: whole = Nearest(size); break;
      case Rounding::kNearestAway: whole = size - down >= 0.5 ? up : down; break;
      case Rounding::kFloor: whole = x < 0 ? up : down; break;
      case Rounding::kCeil: whole = x > 0 ? up : down; break;
      case Rounding::kOdd: whole = Cut(down * 0.5) == down * 0.5 ? up : down; break;
      case Rounding::kTrunc: break;
    }
    const Doubles rounded = whole * Inverse(scale, 0);
    return WithSignOf(x, rounded >= 0x1p128 ? Broadcast<Doubles>(__builtin_inf()) : rounded);
  }
};

}  // namespace
}  // namespace npu_emu
