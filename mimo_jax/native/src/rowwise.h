// What stands between the products of a layer. Each function takes one row, and computes in float32.
#pragma once

#include <cmath>

#include "vectors.h"

namespace mimo {

// The sum of some rows of a table. Ids out of range add nothing.
inline void sum_rows(const Half* table, Index rows, const int32_t* ids, Index count, float* out,
                     Index width) {
  for (Index i = 0; i < width; i += kPanel) {
    Panel total{};
    for (const int32_t* id = ids; id < ids + count; ++id) {
      if (0 <= *id && *id < rows) total = total + read(table + *id * width + i, width - i);
    }
    write(out + i, total, width - i);
  }
}

INLINE Floats sigmoid(Floats x) {
  Floats small = exp(-maximum(x, -x));
  return select(x < 0, small, splat(1)) / (1 + small);
}

// silu(gate) · up · scale.
inline void swiglu(const Half* gate, const Half* up, float scale, Half* out, Index width) {
  for (Index i = 0; i < width; i += kPanel) {
    Panel g = read(gate + i, width - i);
    write(out + i, g * Panel{sigmoid(g.even), sigmoid(g.odd)} * read(up + i, width - i) * scale, width - i);
  }
}

// Returns the gradient of the scale. silu'(g) = s · (1 + g · (1 - s)), where s = sigmoid(g).
inline float swiglu_gradients(const Half* gate, const Half* up, float scale, const Half* d_out, Half* d_gate,
                              Half* d_up, Index width) {
  Panel d_scale{};
  for (Index i = 0; i < width; i += kPanel) {
    Panel g = read(gate + i, width - i), u = read(up + i, width - i), d = read(d_out + i, width - i);
    Panel s = {sigmoid(g.even), sigmoid(g.odd)};
    Panel slope = s * Panel{1 + g.even * (1 - s.even), 1 + g.odd * (1 - s.odd)};
    write(d_gate + i, d * u * slope * scale, width - i);
    write(d_up + i, d * g * s * scale, width - i);
    d_scale = d_scale + d * g * s * u;
  }
  return sum(d_scale.even + d_scale.odd);
}

// Turns the pairs (i, i + half) of each head by the angles, or by their negatives; the rest passes through.
inline void rotate(const Half* x, const float* cos, const float* sin, float sign, Half* out, Index heads,
                   Index dim, Index half) {
  std::copy_n(x, heads * dim, out);
  for (Index i = 0; i < half; i += kPanel) {
    Panel c = read(cos + i, dim - i), s = read(sin + i, dim - i) * sign;
    for (Index at = i; at < heads * dim; at += dim) {
      Panel a = read(x + at, heads * dim - at), b = read(x + at + half, heads * dim - at - half);
      write(out + at, a * c + b * s * -1, half - i);
      write(out + at + half, b * c + a * s, half - i);
    }
  }
}

inline float dot(const float* a, const float* b, Index width) {
  Floats total{};
  for (Index i = 0; i < width; i += kLanes)
    total += load<Floats>(a + i, width - i) * load<Floats>(b + i, width - i);
  return sum(total);
}

// out[width] = x[depth] · w[depth, width], in float32.
inline void exact_product(const float* x, const float* w, float* out, Index depth, Index width) {
  constexpr Index kChains = 4;  // Independent sums, so that no step waits for the last.
  for (Index j = 0; j < width; j += kLanes) {
    Floats totals[kChains] = {};
    for (Index i = 0; i < depth; i += kChains) {
#pragma GCC unroll 4
      for (Index c = 0; c < kChains; ++c) {
        if (i + c < depth)
          totals[c] += x[i + c] * load<Floats>(w + (i + c) * width + j, (depth - i - c) * width - j);
      }
    }
    store(out + j, (totals[0] + totals[1]) + (totals[2] + totals[3]), width - j);
  }
}

// scale · x / sqrt(mean(x²) + eps). Returns the inverse of that root.
inline float rms_norm(const float* x, const float* scale, float eps, float* out, Index width) {
  float inverse = 1 / std::sqrt(dot(x, x, width) / width + eps);
  for (Index i = 0; i < width; i += kLanes) {
    store(out + i, load<Floats>(x + i, width - i) * inverse * load<Floats>(scale + i, width - i), width - i);
  }
  return inverse;
}

// Adds to d_scale.
inline void rms_norm_gradients(const float* x, const float* scale, float inverse, const float* d_out,
                               float* d_x, float* d_scale, Index width) {
  Floats radial{};
  auto at = [width](const float* row, Index i) { return load<Floats>(row + i, width - i); };
  for (Index i = 0; i < width; i += kLanes) {
    Floats along = at(d_out, i) * at(x, i);
    radial += along * at(scale, i);
    store(d_scale + i, at(d_scale, i) + along * inverse, width - i);
  }
  float shrink = sum(radial) * inverse * inverse / width;
  for (Index i = 0; i < width; i += kLanes) {
    store(d_x + i, (at(d_out, i) * at(scale, i) - at(x, i) * shrink) * inverse, width - i);
  }
}

}  // namespace mimo
