// Temperature, top-k and top-p for one row of logits, as sampling/filters.py defines them.
#pragma once

#include <array>
#include <cmath>
#include <functional>
#include <limits>

#include "threads.h"

namespace mimo {

// Appends the weights that reach `least`, which is positive. It may write to all of the next kLanes places.
INLINE float* append_from(float* to, Floats weights, float least) {
#if MIMO_AVX2
  static constexpr auto kSetBits = [] {  // For each byte, the places of its set bits, in four bits each.
    std::array<uint32_t, 256> places{};
    for (int bits = 1; bits < 256; ++bits)
      places[bits] = places[bits & (bits - 1)] << 4 | __builtin_ctz(bits);
    return places;
  }();
  int kept = _mm256_movemask_ps((__m256)(weights >= least));
  store(to,
        _mm256_permutevar8x32_ps(weights, (__m256i)(kSetBits[kept] >> Words{0, 4, 8, 12, 16, 20, 24, 28})));
  return to + __builtin_popcount(kept);
#else
  if (!(largest(weights) >= least)) return to;
  for (int i = 0; i < kLanes; ++i) *to = weights[i], to += weights[i] >= least;
  return to;
#endif
}

// The largest t at which the weights ≥ t have `need` in mass or in number, given that t ≥ `least`.
// Weights lie in [0, 1] and are ordered as their bits are, so a histogram finds the one bin to sort.
template <bool kByMass>
float threshold(const float* weights, Index count, double need, float least) {
  constexpr int kShift = 19, kBins = (0x3f800000 >> kShift) + 1;
  auto bin_of = [](float weight) { return std::min<uint32_t>(load<uint32_t>(&weight) >> kShift, kBins - 1); };
  thread_local Scratch scratch;
  float *first = scratch.get<float>(count + kLanes), *last = first;
  for (Index i = 0; i < count; i += kLanes)
    last = append_from(last, load<Floats>(weights + i, count - i), least);
  double bins[kBins] = {}, above = 0;
  for (float* weight = first; weight < last; ++weight) bins[bin_of(*weight)] += kByMass ? *weight : 1;
  uint32_t bin = kBins - 1;
  for (; !(bins[bin] > 0 && above + bins[bin] >= need); above += bins[bin--]) {
    if (bin == 0) return least;
  }
  last = std::remove_if(first, last, [&](float weight) { return bin_of(weight) != bin; });
  std::sort(first, last, std::greater<float>());
  while (first + 1 < last && (above += kByMass ? *first : 1) < need) ++first;
  return *first;
}

// Zeroes the weights below `floor` and scales the rest; returns their sum.
inline float keep_from(float* weights, Index count, float floor, float scale = 1) {
  Floats total{};
  for (Index i = 0; i < count; i += kLanes) {
    Floats weight = load<Floats>(weights + i, count - i);
    weight = select(weight < floor, Floats{}, weight * scale);
    total += weight;
    store(weights + i, weight, count - i);
  }
  return sum(total);
}

struct Filtered {
  float peak, normalizer, entropy;  // A kept token's log-probability is (logit - peak) / T - normalizer.
};

inline Filtered filter(const float* logits, Index count, float temperature, Index top_k, float top_p,
                       float* probs) {
  auto logits_at = [&](Index i) {
    if (__builtin_expect(i + kLanes <= count, 1)) return load<Floats>(logits + i);
    Floats last = splat(-std::numeric_limits<float>::infinity());
    std::memcpy(&last, logits + i, (count - i) * sizeof(float));
    return last;
  };
  Floats top = logits_at(0), totals{}, moments{};
  for (Index i = 0; i < count; i += kLanes) top = maximum(top, logits_at(i));
  float peak = largest(top), divisor = temperature > 0 ? temperature : 1;
  for (Index i = 0; i < count; i += kLanes) {
    Floats scaled = (logits_at(i) - peak) / divisor, weight = exp(scaled);
    totals += weight;
    moments += select(weight > 0, weight * scaled, Floats{});
    store(probs + i, weight, count - i);
  }
  float total = sum(totals), mass = total, entropy = std::log(total) - sum(moments) / total;
  if (temperature > 0) {
    constexpr float kTiny = std::numeric_limits<float>::min();
    if (top_k > 0) mass = keep_from(probs, count, threshold<false>(probs, count, top_k, kTiny));
    float negligible = std::max(kTiny, (1 - top_p) * mass / count);  // All below it hold under 1 - p.
    if (top_p < 1) mass = keep_from(probs, count, threshold<true>(probs, count, top_p * mass, negligible));
    keep_from(probs, count, 0, 1 / mass);
  } else {
    std::fill_n(probs, count, 0.f);
    probs[(std::find(logits, logits + count, peak) - logits) % count] = 1;
  }
  return {peak, std::log(mass), entropy};
}

// Bit i of the result says whether probs[i] is positive.
inline void to_bitmap(const float* probs, Index count, uint8_t* bytes) {
  typedef float Eight __attribute__((vector_size(32)));
  typedef int8_t Flags __attribute__((vector_size(8)));
  for (Index i = 0; i < count; i += 8) {
    Eight x{};
    i + 8 <= count ? std::memcpy(&x, probs + i, sizeof x)
                   : std::memcpy(&x, probs + i, (count - i) * sizeof(float));
    uint64_t flags = (uint64_t)__builtin_convertvector(x > 0, Flags) & 0x8040201008040201;
    bytes[i / 8] = flags * 0x0101010101010101 >> 56;  // Adds the eight bytes.
  }
}

}  // namespace mimo
