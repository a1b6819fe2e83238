// With AVX2, the few queries of a decode step read their keys where they lie, while later ones are fetched.
#pragma once

#include "tiles.h"

namespace mimo {

struct Span {
  const Half *start, *stop;
};

#if MIMO_AVX2
constexpr int kFewQueries = 4;

// Runs through spans of memory, and then repeats the last. A product moves it on by as much as it reads
// itself, since the processor would stall on a burst of fetches.
struct SpanLookahead {
  const Span *span, *last;
  const Half* next = span->start;

  INLINE void fetch(Index count = kPanel) {
    __builtin_prefetch(next, 0, 2);
    if (__builtin_expect((next += count) >= span->stop, 0)) span += span < last, next = span->start;
  }
};

// Eight numbers from `start` on, of every other column. Lane j of to[i] gets pair i of column 2j.
INLINE void transpose_eight(Words (&to)[4], const Half* const* columns, Index start) {
  auto two = [&](int i) {
    return _mm256_set_m128i(_mm_loadu_si128((const __m128i*)(columns[2 * i + kLanes] + start)),
                            _mm_loadu_si128((const __m128i*)(columns[2 * i] + start)));
  };
  __m256i a = two(0), b = two(1), c = two(2), d = two(3);
  __m256i low_ab = _mm256_unpacklo_epi32(a, b), high_ab = _mm256_unpackhi_epi32(a, b);
  __m256i low_cd = _mm256_unpacklo_epi32(c, d), high_cd = _mm256_unpackhi_epi32(c, d);
  to[0] = (Words)_mm256_unpacklo_epi64(low_ab, low_cd), to[1] = (Words)_mm256_unpackhi_epi64(low_ab, low_cd);
  to[2] = (Words)_mm256_unpacklo_epi64(high_ab, high_cd),
  to[3] = (Words)_mm256_unpackhi_epi64(high_ab, high_cd);
}

// Few rows times one panel whose columns lie anywhere, and whose depth is a multiple of 8. The columns are
// transposed in registers, while the sums wait for their products. Calls emit(row, result).
template <int kRows = kFewQueries, class Emit>
INLINE void multiply_columns(const Word* a, Index stride, Index rows, const Half* const* columns, Index depth,
                             SpanLookahead& ahead, const Emit& emit) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_columns<kRows - 1>(a, stride, rows, columns, depth, ahead, emit);
  }
  Panel totals[kRows] = {};
  SpanLookahead local = ahead;
  for (Index start = 0; start < depth; start += 8) {
    Words even[4], odd[4];
    local.fetch(32), local.fetch(32), transpose_eight(even, columns, start);
    local.fetch(32), local.fetch(32), transpose_eight(odd, columns + 1, start);
#pragma GCC unroll 8
    for (int step = 0; step < 8; ++step) {
      auto widened = [&](Words pairs) { return step % 2 ? pairs & 0xffff0000u : pairs << 16; };
      Step right = {widened(even[step / 2]), widened(odd[step / 2])};
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) add_product(totals[row], a[row * stride + start + step], right);
    }
  }
  ahead = local;
#pragma GCC unroll 4
  for (int row = 0; row < kRows; ++row) emit(row, totals[row]);
}
#endif

}  // namespace mimo
