// The processor's widest vectors, through the extensions that GCC and Clang share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#if defined(__AVX2__) && !defined(__AVX512F__)
#define MIMO_AVX2 1  // And nothing wider.
#endif

#define INLINE inline __attribute__((always_inline))

namespace mimo {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kPanel = 2 * kLanes;  // The bfloat16 numbers in one vector.

using Index = int64_t;
using Half = uint16_t;  // The bits of a bfloat16.
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes), may_alias, aligned(4)));

// kPanel neighbouring numbers. Split this way, they convert from and to bfloat16 without a shuffle.
struct Panel {
  Floats even, odd;
};

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// Reads `count` elements, or a whole vector if there are more; the rest is zero.
template <class Vector, class T>
INLINE Vector load(const T* from, Index count = sizeof(Vector) / sizeof(T)) {
  Vector v{};
  if (__builtin_expect(count >= Index(sizeof v / sizeof(T)), 1)) {
    std::memcpy(&v, from, sizeof v);
  } else if (count > 0) {
    Vector part{};  // Apart from `v`, which can then stay in a register.
    std::memcpy(&part, from, count * sizeof(T));
    v = part;
  }
  return v;
}

template <class Vector, class T>
INLINE void store(T* to, Vector v, Index count = sizeof(Vector) / sizeof(T)) {
  if (__builtin_expect(count >= Index(sizeof v / sizeof(T)), 1)) {
    std::memcpy(to, &v, sizeof v);
  } else if (count > 0) {
    Vector part = v;
    std::memcpy(to, &part, count * sizeof(T));
  }
}

template <int kFirst, int kStride, int kOther, class Vector, size_t... kLane>
INLINE Vector pick(Vector a, Vector b, std::index_sequence<kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 * kStride + kLane % 2 * kOther)...);
#else
  return __builtin_shuffle(a, b, Ints{int32_t(kFirst + kLane / 2 * kStride + kLane % 2 * kOther)...});
#endif
}

// Half 0 or 1 of a0 b0 a1 b1 ...
template <int kHalf, class Vector>
INLINE Vector zip(Vector a, Vector b) {
  return pick<kHalf * kLanes / 2, 1, kLanes>(a, b, std::make_index_sequence<kLanes>());
}

// Every other lane of a and b joined, from lane 0 or 1.
template <int kParity, class Vector>
INLINE Vector unzip(Vector a, Vector b) {
  return pick<kParity, 4, 2>(a, b, std::make_index_sequence<kLanes>());
}

INLINE void transpose(Words (&rows)[kLanes]) {
#if MIMO_AVX2
  // A zip takes two shuffles here, since AVX2 works in halves. These rounds take one for each vector.
  __m256i pairs[8], fours[8];
#pragma GCC unroll 4
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_epi32((__m256i)rows[i], (__m256i)rows[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_epi32((__m256i)rows[i], (__m256i)rows[i + 1]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    int from = i / 2 * 4 + i % 2;
    fours[2 * i] = _mm256_unpacklo_epi64(pairs[from], pairs[from + 2]);
    fours[2 * i + 1] = _mm256_unpackhi_epi64(pairs[from], pairs[from + 2]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    rows[i] = (Words)_mm256_permute2x128_si256(fours[i], fours[i + 4], 0x20);
    rows[i + 4] = (Words)_mm256_permute2x128_si256(fours[i], fours[i + 4], 0x31);
  }
#else
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Words next[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2]);
      next[2 * i + 1] = zip<1>(rows[i], rows[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
#endif
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats select(Ints mask, Floats a, Floats b) { return mask ? a : b; }
INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

template <class Combine>
INLINE float reduce(Floats x, Combine combine) {
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) x = combine(zip<0>(x, x), zip<1>(x, x));
  return x[0];
}
INLINE float sum(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}
INLINE float largest(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return maximum(a, b); });
}

INLINE Panel widen(Words pairs) { return {(Floats)(pairs << 16), (Floats)(pairs & 0xffff0000u)}; }

// To the nearest bfloat16, ties to even. A NaN stays one.
INLINE Words narrow(Panel x) {
  auto rounded = [](Floats value) {
    Words bits = (Words)value;
    return (Words)select(value == value, (Floats)(bits + 0x7fffu + (bits >> 16 & 1u)),
                         splat(__builtin_nanf("")));
  };
  return rounded(x.even) >> 16 | (rounded(x.odd) & 0xffff0000u);
}

INLINE Panel read(const Half* from, Index count) { return widen(load<Words>(from, count)); }
INLINE Panel read(const float* from, Index count) {
  Floats low = load<Floats>(from, count), high = load<Floats>(from + kLanes, count - kLanes);
  return {unzip<0>(low, high), unzip<1>(low, high)};
}
INLINE void write(Half* to, Panel x, Index count) { store(to, narrow(x), count); }
INLINE void write(float* to, Panel x, Index count) {
  store(to, zip<0>(x.even, x.odd), count);
  store(to + kLanes, zip<1>(x.even, x.odd), count - kLanes);
}

INLINE Panel operator+(Panel a, Panel b) { return {a.even + b.even, a.odd + b.odd}; }
INLINE Panel operator*(Panel a, Panel b) { return {a.even * b.even, a.odd * b.odd}; }
INLINE Panel operator*(Panel a, float b) { return {a.even * b, a.odd * b}; }

// e^x = 2^n · e^r with |r| ≤ ln(2)/2, by Taylor's series to r^7. For x ≤ 88; 0 below -87.
INLINE Floats exp(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves a whole number in the low bits.
  Floats shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  Floats r = x - n * 0.693359375f + n * 2.12194440e-4f, series = splat(1.f / 5040);
#pragma GCC unroll 7
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + term;
  return select(x < -87.f, Floats{}, series * (Floats)(((Words)shifted + 127u) << 23));
}

}  // namespace mimo
