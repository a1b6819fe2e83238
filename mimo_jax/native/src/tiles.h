// The inner product of every kernel, and the layouts in which it reads its operands.
//
// A word holds what one step of a sum takes from a row: two bfloat16 numbers where the processor multiplies
// such pairs, and otherwise one float32. Every sum runs from its first step to its last in one register, so
// a row's result depends neither on the other rows nor on the number of threads.
#pragma once

#include "vectors.h"

namespace mimo {

typedef uint32_t Word __attribute__((may_alias));

#if defined(__AVX512BF16__)
constexpr int kPerWord = 2;
INLINE Floats multiply_add(Floats total, Words a, Words b) {
  return (Floats)_mm512_dpbf16_ps((__m512)total, (__m512bh)a, (__m512bh)b);
}
#else
constexpr int kPerWord = 1;
INLINE Floats multiply_add(Floats total, Words a, Words b) { return total + (Floats)a * (Floats)b; }
#endif

#if defined(__AVX512F__)
constexpr int kTileRows = 8;
#elif defined(__AVX2__)
constexpr int kTileRows = 6;  // Twelve sums, a step and a row's word leave one of the sixteen registers free.
#else
constexpr int kTileRows = 4;
#endif

// The height of the next tile. Tiles are about equal, since a low one has too few sums to keep the pipes
// full.
constexpr Index tile_height(Index rows_left) { return ceil_div(rows_left, ceil_div(rows_left, kTileRows)); }

constexpr Index steps_of(Index depth) { return ceil_div(depth, kPerWord); }

// One step of kPanel columns of the right operand.
struct Step {
  Words even, odd;
};

INLINE Step widened_step(Words pairs) {
  Panel wide = widen(pairs);
  return {(Words)wide.even, (Words)wide.odd};
}

// A strip (matrices.h), read where it lies. Without pairs, each step is widened on the way.
struct StripPanel {
  static constexpr Index kStride = kPerWord * kPanel;
  const Half* data;

  INLINE Step operator[](Index step) const {
    const Half* from = data + step * kStride;
    if constexpr (kPerWord == 2) return *reinterpret_cast<const Step*>(from);
    return widened_step(load<Words>(from));
  }
};

// A whole panel of rows that lie anywhere, read where they lie. Not for words that hold pairs.
struct ScatteredPanel {
  const Half* const* rows;
  Index column;

  INLINE Step operator[](Index step) const { return widened_step(load<Words>(rows[step] + column)); }
};

// Rows of the left operand: step s of row r is words[r * row_stride + s * step_stride].
struct Left {
  const Word* words;
  Index row_stride, step_stride;
};

// Cache lines to fetch while a product runs: `lines` in each of `rows` rows.
struct Lookahead {
  const char* row = nullptr;
  Index stride = 0, lines = 0, rows = 0, line = 0;

  INLINE void fetch() {
    if (rows == 0) return;
    __builtin_prefetch(row + 64 * line, 0, 2);
    if (++line == lines) line = 0, row += stride, --rows;
  }
};
// The same along one stream, by `advance` bytes a step, which is at most kPerWord lines.
struct StreamLookahead {
  const char* next;
  Index advance;

  INLINE void fetch() {
    __builtin_prefetch(next, 0, 2);
    if constexpr (kPerWord == 2) __builtin_prefetch(next + advance / 2, 0, 2);
    next += advance;
  }
};
struct NoLookahead {
  void fetch() {}
};

// Left to itself, GCC reads the step again for each row, and the loads then hold up the products.
INLINE Step in_registers(Step step) {
#if defined(__x86_64__)
  asm("" : "+v"(step.even), "+v"(step.odd));
#endif
  return step;
}

INLINE void add_product(Panel& total, Word left, Step right) {
  total.even = multiply_add(total.even, left - Words{}, right.even);
  total.odd = multiply_add(total.odd, left - Words{}, right.odd);
}

// `b` points to Steps, or is a StripPanel or a ScatteredPanel.
template <int kRows, class Right, class Ahead, class Emit>
INLINE void multiply_tile(Left a, Right b, Index steps, Ahead& ahead, const Emit& emit) {
  Panel totals[kRows] = {};
  Ahead local = ahead;
  for (Index step = 0; step < steps; ++step, a.words += a.step_stride) {
    local.fetch();
    Step right = in_registers(b[step]);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) add_product(totals[row], a.words[row * a.row_stride], right);
  }
  ahead = local;
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) emit(row, totals[row]);
}

// From kFewest to kRows rows times one panel. Calls emit(row, result).
template <int kRows = kTileRows, int kFewest = 1, class Right, class Ahead, class Emit>
INLINE void multiply_rows(Left a, Index rows, Right b, Index steps, Ahead& ahead, const Emit& emit) {
  if (rows >= kRows) {
    multiply_tile<kRows>(a, b, steps, ahead, emit);
  } else if constexpr (kRows > kFewest) {
    multiply_rows<kRows - 1, kFewest>(a, rows, b, steps, ahead, emit);
  }
}

// Rows that lie one after another, times `panels` panels. Calls emit(row, panel, result).
template <class Emit, class Ahead = NoLookahead>
void multiply(const Word* a, Index stride, Index rows, const Step* b, Index panels, Index steps,
              const Emit& emit, Ahead ahead = {}) {
  for (Index first = 0, height; first < rows; first += height) {
    height = tile_height(rows - first);
    for (Index panel = 0; panel < panels; ++panel) {
      multiply_rows({a + first * stride, stride, 1}, height, b + panel * steps, steps, ahead,
                    [&](int row, Panel result) { emit(first + row, panel, result); });
    }
  }
}

// The same where the left operand is packed as the right one is: its columns are the result's rows.
template <class Emit>
void multiply_transposed(const Step* a, Index rows, const Step* b, Index panels, Index steps,
                         const Emit& emit) {
  NoLookahead none;
  for (Index first = 0; first < rows; first += kPanel, a += steps) {
    for (Index slot = 0, height; slot < kPanel; slot += height) {
      height = tile_height(kPanel - slot);
      auto row_in = [first](size_t slot) -> Index { return first + slot % kLanes * 2 + slot / kLanes; };
      if (slot % kLanes + height <= kLanes && row_in(slot) >= rows) continue;  // All its rows are padding.
      for (Index panel = 0; panel < panels; ++panel) {
        multiply_rows<kTileRows, kPanel / ceil_div(kPanel, kTileRows)>(
            {reinterpret_cast<const Word*>(a) + slot, 1, kPanel}, height, b + panel * steps, steps, none,
            [&](int i, Panel result) {
              if (row_in(slot + i) < rows) emit(row_in(slot + i), panel, result);
            });
      }
    }
  }
}

// The words of a row of the left operand, padded to whole vectors.
constexpr Index padded_words(Index depth) { return ceil_div(depth, kPanel) * kPanel / kPerWord; }

INLINE void put_words(Word* to, Words pairs) {
  if constexpr (kPerWord == 2) {
    store(to, pairs);
  } else {
    write(reinterpret_cast<float*>(to), widen(pairs), kPanel);
  }
}

INLINE void pack_row(Word* to, const Half* row, Index depth) {
  for (Index i = 0; i < depth; i += kPanel) put_words(to + i / kPerWord, load<Words>(row + i, depth - i));
}

// Packs a right operand [depth, width] as [panels][steps]; row_at(i) points to its row i.
template <class RowAt>
INLINE void pack_rows(Step* to, const RowAt& row_at, Index depth, Index width) {
  Index steps = steps_of(depth);
  for (Index step = 0; step < steps; ++step) {
    bool paired = kPerWord == 2 && 2 * step + 1 < depth;
    const Half *first = row_at(step * kPerWord), *second = paired ? row_at(2 * step + 1) : first;
    for (Index column = 0; column < width; column += kPanel) {
      Words a = load<Words>(first + column, width - column);
      Step& packed = to[column / kPanel * steps + step];
      if constexpr (kPerWord == 2) {
        Words b = paired ? load<Words>(second + column, width - column) : Words{};
        packed = {(a & 0xffffu) | b << 16, a >> 16 | (b & 0xffff0000u)};
      } else {
        packed = widened_step(a);
      }
    }
  }
}

// The same from its transpose [width, depth]; column_at(j) points to its column j.
template <class ColumnAt>
INLINE void pack_columns(Step* to, const ColumnAt& column_at, Index depth, Index width) {
  Index steps = steps_of(depth);
  for (Index half = 0; half < 2 * ceil_div(width, kPanel); ++half) {
    const Half* columns[kLanes];  // Past the last column it is repeated, and the results are dropped.
    for (int i = 0; i < kLanes; ++i)
      columns[i] = column_at(std::min(half / 2 * kPanel + 2 * i + half % 2, width - 1));
    Words* packed = reinterpret_cast<Words*>(to + half / 2 * steps) + half % 2;
    for (Index start = 0; start < depth; start += kPanel) {
      Words block[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) block[i] = load<Words>(columns[i] + start, depth - start);
      transpose(block);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        Index at = start + 2 * i;
        if (at < depth) packed[at / kPerWord * 2] = kPerWord == 2 ? block[i] : block[i] << 16;
        if (kPerWord == 1 && at + 1 < depth) packed[at * 2 + 2] = block[i] & 0xffff0000u;
      }
    }
  }
}

}  // namespace mimo
