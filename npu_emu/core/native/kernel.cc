// One tile of a product: packing its operands, and choosing a method. This file is compiled once
// for each instruction set, with KERNEL as the name to define and INSTRUCTION_SET as its label.

#include "methods.h"
#include "product.h"
#include "vector_unit.h"
#include "vectors.h"

namespace npu_emu {
namespace {

using Words = Vector<uint32_t>;

INLINE int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }

// Prefetches what a later panel or row will read. An address beyond the buffer is harmless.
INLINE void Prefetch(const char* from, int64_t ahead) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(from) + ahead;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// Reads one matrix as float32. `across` and `along` are its strides across K and along it.
class Operand {
 public:
  Operand(const Matrices& x, int64_t item, int64_t first, int64_t across, int64_t along)
      : type_(x.type),
        size_(x.type == Type::kFloat32 ? 4 : 2),
        across_(across * size_),
        along_(along * size_),
        data_(static_cast<const char*>(x.data) + (item * x.item_stride + first * across) * size_),
        least_unit_(__builtin_ldexp(1.0, x.least_exponent)) {}

  double least_unit() const { return least_unit_; }

  // `count` values from k on, in one row or column. The other lanes are 0.
  INLINE Floats Along(int64_t line, int64_t k, int64_t count) const {
    const char* from = data_ + line * across_ + k * along_;
    Prefetch(from, 4 * across_);
    return Read(from, along_, count);
  }

  // Calls `put(k, values)` for each k in [first, first + depth), with `count` lines from `line` on.
  template <class Put>
  INLINE void Across(int64_t line, int64_t count, int64_t first, int64_t depth, Put put) const {
    const char* corner = data_ + line * across_ + first * along_;
    const int64_t per_vector = kBytes / size_;
    int64_t k = 0;
    // Where K is contiguous, as in a Linear's weight, read square blocks and transpose them.
    for (; along_ == size_ && count >= kFloats && k + per_vector <= depth; k += per_vector) {
      Words square[kFloats];
      UNROLL for (int i = 0; i < kFloats; ++i)
        square[i] = Load<Words>(corner + i * across_ + k * size_);
      Transpose(square);
      for (int i = 0; i < kFloats; ++i) {
        if (type_ == Type::kFloat32) {
          put(k + i, BitCast<Floats>(square[i]));
        } else {  // The host is little-endian.
          put(k + 2 * i, Decode(square[i]));
          put(k + 2 * i + 1, Decode(square[i] >> 16));
        }
      }
    }
    for (; k < depth; ++k) {
      Prefetch(corner + k * along_, kColumnMultiple * across_);
      put(k, Read(corner + k * along_, across_, count));
    }
  }

 private:
  INLINE Floats Decode(Words codes) const {
    return type_ == Type::kFloat16 ? FromFloat16(codes) : BitCast<Floats>(codes << 16);
  }

  INLINE Floats Read(const char* from, int64_t stride, int64_t count) const {
    if (stride != size_ || count < kFloats) return ReadEach(from, stride, Min(count, kFloats));
    return type_ == Type::kFloat32 ? Load<Floats>(from) : Decode(LoadCodes(from));
  }

  NOINLINE Floats ReadEach(const char* from, int64_t stride, int64_t count) const {
    uint32_t words[kFloats] = {};
    for (int64_t i = 0; i < count; ++i, from += i < count ? stride : 0)
      words[i] = type_ == Type::kFloat32 ? Load<uint32_t>(from) : Load<uint16_t>(from);
    return type_ == Type::kFloat32 ? Load<Floats>(words) : Decode(Load<Words>(words));
  }

  Type type_;
  int64_t size_, across_, along_;
  const char* data_;
  double least_unit_;
};

// Packs values as a method's elements. Their units (2^exponent), if any, go `plane` elements on.
template <class Method>
INLINE void Pack(Floats values, double least_unit, typename Method::Element* to, int64_t plane) {
  if constexpr (sizeof *to == sizeof(float)) {
    Store(to, values);
    if constexpr (Method::kPlanes == 2) {
      const Floats unit = BitCast<Floats>(BitCast<Ints>(values) & 0x7f800000);
      Store(to + plane, values == 0 ? unit : Max(unit, Broadcast<Floats>(float(least_unit))));
    }
  } else {
    const Halves halves = Widen(values);
    UNROLL for (int half = 0; half < kFloats; half += kDoubles) {
      const Doubles wide = half ? halves.high : halves.low;
      Store(to + half, wide);
      if constexpr (Method::kPlanes == 2) {
        const Doubles unit = BitCast<Doubles>(BitCast<Longs>(wide) & 0x7ff0000000000000);
        const auto counts = (wide != 0) & (unit < __builtin_inf());
        Store(to + plane + half, counts ? Max(unit, Broadcast<Doubles>(least_unit)) : Doubles{});
      }
    }
  }
}

INLINE bool Any(Ints flags) {
  int32_t any = 0;
  for (int i = 0; i < kFloats; ++i) any |= flags[i];
  return any;
}

// Runs a method over a tile. The accumulators are kept as [panel][row][column].
template <class Method>
class Pass {
 public:
  using Element = typename Method::Element;
  static constexpr int kColumns = Method::kColumns, kPlanes = Method::kPlanes;
  // Only the `TensorCore` method can refuse operands or sums for their values.
  static constexpr bool kChecks = kPlanes == 2 && sizeof(Element) == sizeof(float);
  static_assert(kColumns % kFloats == 0 && kColumnMultiple % kColumns == 0);
  static_assert(kRowMultiple % Method::kRows == 0);

  Pass(const Product& product, const Tile& tile, int64_t pass, char* scratch)
      : product_(product),
        tile_(tile),
        pass_(pass),
        pitch_(RowPitch(pass)),
        left_(product.left, tile.item, tile.row, product.left.row_stride,
              product.left.column_stride),
        right_(product.right, tile.item, tile.column, product.right.column_stride,
               product.right.row_stride),
        sums_(reinterpret_cast<float*>(scratch)),
        rows_(reinterpret_cast<Element*>(scratch + SumsBytes(tile))),
        panel_(reinterpret_cast<Element*>(scratch + SumsBytes(tile) + RowsBytes(tile, pass))) {}

  // Computes the tile, or returns false with the result unwritten if its values do not suit.
  bool Run() {
    Ints immodest = Start();
    for (int64_t first = 0; first < product_.depth; first += pass_) {
      const int64_t depth = Min(pass_, product_.depth - first);
      immodest |= PackRows(first, depth);
      for (int64_t column = 0; column < tile_.columns; column += kColumns) {
        immodest |= PackPanel(column, first, depth);
        if (kChecks && Any(immodest)) return false;
        Multiply(depth, Sums(0, column));
      }
    }
    EachRow(product_.result, [](float* sums, float* row, int64_t stride, int64_t count) {
      if (stride == 1 && count == kColumns) return void(std::memcpy(row, sums, 4 * kColumns));
      for (int64_t i = 0; i < count; ++i) row[i * stride] = sums[i];
    });
    return true;
  }

 private:
  float* Sums(int64_t row, int64_t column) const {
    return sums_ + column * tile_.rows + row * kColumns;
  }

  // Calls `visit(sums, row, stride, count)` for each row of each panel, and its place in `x`.
  template <class Visit>
  INLINE void EachRow(const Matrices& x, Visit visit) const {
    float* corner = static_cast<float*>(x.data) + tile_.item * x.item_stride +
                    tile_.row * x.row_stride + tile_.column * x.column_stride;
    for (int64_t column = 0; column < tile_.columns; column += kColumns) {
      const int64_t count = Min(kColumns, tile_.columns - column);
      for (int64_t row = 0; row < tile_.rows; ++row) {
        float* place = corner + row * x.row_stride + column * x.column_stride;
        visit(Sums(row, column), place, x.column_stride, count);
      }
    }
  }

  Ints Start() const {
    Ints immodest = {};
    EachRow(product_.start, [&](float* sums, const float* row, int64_t stride, int64_t count) {
      UNROLL for (int i = 0; i < kColumns; i += kFloats) Store(sums + i, Broadcast<Floats>(*row));
      if (stride != 0)
        for (int64_t i = 0; i < count; ++i) sums[i] = row[i * stride];
      if constexpr (kChecks)
        for (int i = 0; i < kColumns; i += kFloats)
          immodest |= Method::IsImmodestSum(Load<Floats>(sums + i));
    });
    return immodest;
  }

  Ints PackRows(int64_t first, int64_t depth) const {
    Ints immodest = {};
    for (int64_t row = 0; row < tile_.rows; ++row) {
      for (int64_t k = 0; k < depth; k += kFloats) {
        const Floats values = left_.Along(row, first + k, depth - k);
        if constexpr (kChecks) immodest |= Method::IsImmodestOperand(values);
        Pack<Method>(values, left_.least_unit(), rows_ + row * kPlanes * pitch_ + k, pitch_);
      }
    }
    return immodest;
  }

  Ints PackPanel(int64_t column, int64_t first, int64_t depth) const {
    Ints immodest = {};
    const Operand right = right_;  // A copy, which no store can alias.
    for (int i = 0; i < kColumns; i += kFloats) {
      const int64_t count = tile_.columns - column - i;
      Element* to = panel_ + i;
      auto put = [&](int64_t k, Floats values) __attribute__((always_inline)) {
        if constexpr (kChecks) immodest |= Method::IsImmodestOperand(values);
        Pack<Method>(values, right.least_unit(), to + k * kPlanes * kColumns, kColumns);
      };
      if (count > 0) right.Across(column + i, count, first, depth, put);
      for (int64_t k = 0; count <= 0 && k < depth; ++k) put(k, Floats{});
    }
    return immodest;
  }

  void Multiply(int64_t depth, float* sums) const {
    auto from = [&](int64_t row) {
      return Panels<Element>{rows_ + row * kPlanes * pitch_, pitch_, panel_, depth};
    };
    const Accumulator how = product_.accumulator;
    int64_t row = 0;
    for (; row + Method::kRows <= tile_.rows; row += Method::kRows)
      Method::template Run<Method::kRows>(how, from(row), sums + row * kColumns);
    for (; row + 2 <= tile_.rows; row += 2)
      Method::template Run<2>(how, from(row), sums + row * kColumns);
    if (row < tile_.rows) Method::template Run<1>(how, from(row), sums + row * kColumns);
  }

  const Product& product_;
  const Tile tile_;
  const int64_t pass_, pitch_;
  const Operand left_, right_;
  float* const sums_;
  Element* const rows_;
  Element* const panel_;
};

void Compute(const Product& product, const Tile& tile, int64_t pass, char* scratch) {
  const Accumulator& how = product.accumulator;
  const bool is_plain = how.alignment_bits < 0 && how.rounding == Rounding::kNearestEven &&
                        how.result_bits == 23 && how.lanes == 1;
  if (pass <= kLongestPass) {
    if (is_plain && how.block == 1) return void(Pass<Chain>(product, tile, pass, scratch).Run());
    if (is_plain) return void(Pass<Blocks>(product, tile, pass, scratch).Run());
    if (TensorCore::Suits(how) && Pass<TensorCore>(product, tile, pass, scratch).Run()) return;
  }
  Pass<General>(product, tile, pass, scratch).Run();
}

}  // namespace

const Kernel KERNEL = {INSTRUCTION_SET, &VECTOR_UNIT, Compute};

}  // namespace npu_emu
