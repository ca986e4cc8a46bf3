// Vectors as wide as this file is being compiled for, in the notation that GCC and Clang share.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

namespace npu_emu {
namespace {

#if defined(__AVX512F__)
constexpr int kBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kBytes = 16, kRegisters = 32;
#else
constexpr int kBytes = 16, kRegisters = 16;
#endif

template <class T, int kLanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kLanes * sizeof(T))));
};
template <class T, int kLanes = kBytes / sizeof(T)>
using Vector = typename VectorOf<T, kLanes>::type;

constexpr int kDoubles = kBytes / 8, kFloats = kBytes / 4;
using Doubles = Vector<double>;
using Longs = Vector<int64_t>;
using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using FewFloats = Vector<float, kDoubles>;  // As many floats as `Doubles` has lanes.

template <class To, class From>
INLINE To BitCast(From x) {
  static_assert(sizeof(To) == sizeof(From));
  To y;
  std::memcpy(&y, &x, sizeof y);
  return y;
}

template <class V>
INLINE V Load(const void* from) {
  V x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

// Loads a vector into a register, to be used many times. GCC would rather load it at each use.
template <class V>
INLINE V LoadOnce(const void* from) {
  V x = Load<V>(from);
#if defined(__AVX2__)
  asm("" : "+v"(x));
#endif
  return x;
}

// Keeps the compiler from holding what a pointer leads to in registers, which it would then spill.
template <class T>
INLINE T* Unrelated(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

template <class V>
INLINE void Store(void* to, V x) {
  std::memcpy(to, &x, sizeof x);
}

template <class V, class T>
INLINE V Broadcast(T x) {
  return x - V{};  // Adding zero would lose the sign of -0.
}

// The operands are never NaN.
template <class V>
INLINE V Max(V a, V b) {
  return a > b ? a : b;
}

// A whole vector's values, as two of float64.
struct Halves {
  Doubles low, high;
};

// GCC takes its generic conversions through memory, so x86 gets the instructions by name.
#if defined(__AVX512F__)
INLINE Doubles Widen(FewFloats x) { return _mm512_cvtps_pd(x); }
INLINE Halves Widen(Floats x) {
  return {Widen(_mm512_castps512_ps256(x)), Widen(_mm512_extractf32x8_ps(x, 1))};
}
INLINE Halves Widen(Ints x) {
  return {_mm512_cvtepi32_pd(_mm512_castsi512_si256(__m512i(x))),
          _mm512_cvtepi32_pd(_mm512_extracti32x8_epi32(__m512i(x), 1))};
}
INLINE FewFloats Narrow(Doubles x) { return _mm512_cvtpd_ps(x); }
INLINE Floats Narrow(Halves x) {
  return _mm512_insertf32x8(_mm512_castps256_ps512(Narrow(x.low)), Narrow(x.high), 1);
}
INLINE Floats MultiplyAdd(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats Max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
#elif defined(__AVX2__)
INLINE Doubles Widen(FewFloats x) { return _mm256_cvtps_pd(x); }
INLINE Halves Widen(Floats x) {
  return {Widen(_mm256_castps256_ps128(x)), Widen(_mm256_extractf128_ps(x, 1))};
}
INLINE Halves Widen(Ints x) {
  return {_mm256_cvtepi32_pd(_mm256_castsi256_si128(__m256i(x))),
          _mm256_cvtepi32_pd(_mm256_extracti128_si256(__m256i(x), 1))};
}
INLINE FewFloats Narrow(Doubles x) { return _mm256_cvtpd_ps(x); }
INLINE Floats Narrow(Halves x) { return _mm256_set_m128(Narrow(x.high), Narrow(x.low)); }
INLINE Floats MultiplyAdd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats Max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
#else
INLINE Doubles Widen(FewFloats x) { return __builtin_convertvector(x, Doubles); }
template <class V>
INLINE Halves Widen(V x) {
  return {Doubles{double(x[0]), double(x[1])}, Doubles{double(x[2]), double(x[3])}};
}
INLINE FewFloats Narrow(Doubles x) { return __builtin_convertvector(x, FewFloats); }
INLINE Floats Narrow(Halves x) {
  return Floats{float(x.low[0]), float(x.low[1]), float(x.high[0]), float(x.high[1])};
}
INLINE Floats MultiplyAdd(Floats a, Floats b, Floats c) {
  for (int i = 0; i < kFloats; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}
#endif

// The values of float16 codes, which are in the low halves of the words.
INLINE Floats FromFloat16(Vector<uint32_t> codes) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(BitCast<__m512i>(codes)));
#else
  const Vector<uint32_t> magnitude = codes & 0x7fff, normal = (magnitude << 13) + (112 << 23);
  const Floats subnormal = __builtin_convertvector(BitCast<Ints>(magnitude), Floats) * 0x1p-24f;
  const auto bits = magnitude < 0x400     ? BitCast<Vector<uint32_t>>(subnormal)
                    : magnitude < 0x7c00 ? normal
                                         : normal | 0x7f800000;
  return BitCast<Floats>(bits | (codes & 0x8000) << 16);
#endif
}

// 16-bit codes, each in a word of its own.
INLINE Vector<uint32_t> LoadCodes(const void* from) {
#if defined(__AVX512F__)
  return BitCast<Vector<uint32_t>>(_mm512_cvtepu16_epi32(Load<__m256i>(from)));
#elif defined(__AVX2__)
  return BitCast<Vector<uint32_t>>(_mm256_cvtepu16_epi32(Load<__m128i>(from)));
#else
  return __builtin_convertvector(Load<Vector<uint16_t, kFloats>>(from), Vector<uint32_t>);
#endif
}

// Transposes a square matrix of words, which has one row in each vector.
INLINE void Transpose(Vector<uint32_t> (&rows)[kFloats]) {
  Ints low = {}, high = {};
  UNROLL for (int i = 0; i < kFloats; ++i) {
    low[i] = i / 2 + i % 2 * kFloats;
    high[i] = low[i] + kFloats / 2;
  }
  auto pick = [](Vector<uint32_t> a, Vector<uint32_t> b, Ints lanes) {
#if defined(__clang__)
    Vector<uint32_t> x = {};
    UNROLL for (int i = 0; i < kFloats; ++i)
      x[i] = (lanes[i] < kFloats ? a : b)[lanes[i] % kFloats];
    return x;
#else
    return __builtin_shuffle(a, b, lanes);
#endif
  };
  // Interleaving the upper half of the rows with the lower, log2(n) times, is a transposition.
  UNROLL for (int round = 1; round < kFloats; round *= 2) {
    Vector<uint32_t> next[kFloats];
    UNROLL for (int i = 0; i < kFloats / 2; ++i) {
      next[2 * i] = pick(rows[i], rows[i + kFloats / 2], low);
      next[2 * i + 1] = pick(rows[i], rows[i + kFloats / 2], high);
    }
    UNROLL for (int i = 0; i < kFloats; ++i) rows[i] = next[i];
  }
}

}  // namespace
}  // namespace npu_emu
