// The orders in which a product's matrices may lie in memory, and how a block of each is packed.
#pragma once

#include "threads.h"
#include "tiles.h"

namespace mimo {

inline Step* packed_block(Index width, Index depth) {
  thread_local Scratch scratch;
  return scratch.get<Step>(ceil_div(width, kPanel) * steps_of(depth));
}

inline void pack_strided(Step* to, const Half* from, Index stride, Index depth, Index width) {
  auto row_at = [&](Index i) {
    for (Index j = 0; j < width; j += 32) __builtin_prefetch(from + (i + 16) * stride + j, 0, 2);
    return from + i * stride;
  };
  pack_rows(to, row_at, depth, width);
}

// How a matrix [depth, width] lies in memory.
enum class Order {
  kRows,
  kColumns,
  kStrips,  // [width / kPanel, depth, kPanel], padded; already packed if words hold pairs.
  kMxfp4,
};

constexpr Index kWidestPanel = 32;  // Python pads the width to this, whatever the processor.
constexpr Index strip_count(Index width) { return ceil_div(width, kWidestPanel) * kWidestPanel / kPanel; }
constexpr Index strip_size(Index depth) { return ceil_div(depth, 2) * 2 * kPanel; }
constexpr Index matrix_size(Order order, Index depth, Index width) {
  return order == Order::kStrips ? strip_count(width) * strip_size(depth) : depth * width;
}

// Rewrites `count` matrices in strips, which a product then reads from first byte to last.
inline void to_strips(const Half* w, Order order, Half* to, Index count, Index depth, Index width) {
  Index strips = strip_count(width);
  for_each_row(count * strips, depth, [&](Index task) {
    Index column = task % strips * kPanel, columns = std::min<Index>(kPanel, width - column);
    Index down = order == Order::kRows ? width : 1, across = order == Order::kRows ? 1 : depth;
    const Half* from = w + task / strips * depth * width + column * across;
    Half* strip = to + task * strip_size(depth);
    if (kPerWord == 2 && order == Order::kRows) {
      pack_rows(reinterpret_cast<Step*>(strip), [&](Index i) { return from + i * down; }, depth, columns);
    } else if (kPerWord == 2) {
      pack_columns(
          reinterpret_cast<Step*>(strip), [&](Index j) { return from + j * across; }, depth, columns);
    } else if (order == Order::kRows && columns == kPanel && depth % 2 == 0) {
      for (Index i = 0; i < depth; ++i) store(strip + i * kPanel, load<Words>(from + i * down));
    } else {
      std::fill_n(strip, strip_size(depth), 0);
      for (Index i = 0; i < depth; ++i) {
        for (Index j = 0; j < columns; ++j) strip[i * kPanel + j] = from[i * down + j * across];
      }
    }
  });
}

// E2M1 codes in the low four bits, times their scales.
INLINE Floats from_mxfp4(Words codes, Words scales) {
  Words magnitude = codes & 7u;
  Words bits = magnitude < 2 ? magnitude * 0x3f000000u : (magnitude << 22) + (126u << 23);
  Words scale = scales == 255 ? 0x7fc00000u + Words{} : scales << 23;
  return (Floats)(bits | (codes & 8u) << 28) * (Floats)scale;
}

// Packs some columns of a matrix in MXFP4, as pallas_kernels/mxfp4.py lays it out.
inline void pack_mxfp4(Step* to, const uint8_t* codes, const uint8_t* scales, Index stride, Index depth,
                       Index width) {
  typedef uint16_t BytePairs __attribute__((vector_size(kPanel)));
  for (Index i = 0; i < depth; i += 2, codes += stride) {
    for (Index j = 0; j < width; j += kPanel) {
      __builtin_prefetch(codes + 16 * stride + j, 0, 2);
      Words code = __builtin_convertvector(load<BytePairs>(codes + j, width - j), Words);
      Words scale = __builtin_convertvector(load<BytePairs>(scales + i / 32 * stride + j, width - j), Words);
      auto row = [&](int shift) {
        return Step{(Words)from_mxfp4(code >> shift, scale & 255u),
                    (Words)from_mxfp4(code >> (shift + 8), scale >> 8)};
      };
      Step first = row(0), second = row(4), *packed = to + j / kPanel * steps_of(depth) + i / kPerWord;
      if constexpr (kPerWord == 2) {
        packed[0] = {first.even >> 16 | second.even, first.odd >> 16 | second.odd};
      } else {
        packed[0] = first, packed[1] = second;
      }
    }
  }
}

// The matrices of a product, counted from `first`.
struct Matrices {
  const Half* data;
  Order order;
  Index first, depth, width;
  const uint8_t* scales = nullptr;  // For MXFP4.

  const Half* corner(Index matrix, Index column) const {
    if (order == Order::kMxfp4) return nullptr;
    const Half* start = data + (first + matrix) * matrix_size(order, depth, width);
    if (order == Order::kStrips) return start + column / kPanel * strip_size(depth);
    return start + column * (order == Order::kRows ? 1 : depth);
  }

  const Step* packed(Index matrix, Index column, Index columns) const {
    const Half* from = corner(matrix, column);
    if (order == Order::kStrips && kPerWord == 2) return reinterpret_cast<const Step*>(from);
    Step* to = packed_block(columns, depth);
    if (order == Order::kMxfp4) {
      Index row = (first + matrix) * depth;
      const uint8_t* codes = reinterpret_cast<const uint8_t*>(data) + row / 2 * width + column;
      pack_mxfp4(to, codes, scales + row / 32 * width + column, width, depth, columns);
    } else if (order == Order::kRows) {
      pack_strided(to, from, width, depth, columns);
    } else if (order == Order::kColumns) {
      pack_columns(to, [&](Index j) { return from + j * depth; }, depth, columns);
    } else {
      for (Index j = 0; j < columns; j += kPanel) {
        pack_strided(to + j / kPanel * steps_of(depth), corner(matrix, column + j), kPanel, depth, kPanel);
      }
    }
    return to;
  }

  Lookahead lines(Index matrix, Index column, Index columns) const {
    if (order == Order::kMxfp4) return {};
    const char* start = reinterpret_cast<const char*>(corner(matrix, column));
    if (order == Order::kRows) return {start, 2 * width, ceil_div(columns, 32), depth};
    return {start, 0, ceil_div(columns * depth, 32), 1};
  }
};

}  // namespace mimo
