// The scores and contexts of a group of queries. The sums of query and keys live only in registers.
//
// tanh(a + b) = 1 - 2 / (1 + exp(2a) exp(2b)), and softmax ignores the constant. So with exp(2b)
// kept per sentence, an additive score needs no transcendental function.
#pragma once

#include "simd/kernels.h"
#include "simd/vector.h"

namespace rnnserve {
namespace {

constexpr float kFactorRange = 43;  // exp(2x) is a normal float up to here

bool factor(const float* x, int width, float* y) {
  Ints outside = {};
  for (int i = 0; i < width; i += kLanes) {
    const Floats value = first(load(x + i), width - i, 0);
    outside |= ~(magnitude(value) <= kFactorRange);
    store(y + i, first(exp_in_range(value + value), width - i, 0));
  }
  return !lanes_above(-to_floats(outside), Floats{});
}

// Two fractions share a division. The cap keeps the product of their denominators finite;
// positive floats order as integers do, and an integer minimum runs on more ports.
RNNSERVE_INLINE Floats denominator(Floats q, Floats k) {
  const Ints bits = (Ints)fma(q, k, splat(1)), cap = (Ints)splat(0x1p40f);
  return (Floats)(bits < cap ? bits : cap);
}

// Adds the terms of two vectors of one key.
template <Scoring kScoring>
RNNSERVE_INLINE Floats add_terms(Floats sum, const float* query, const Floats* v,
                                 const float* key) {
  const Floats q[2] = {load(query), load(query + kLanes)}, k0 = load(key), k1 = load(key + kLanes);
  if constexpr (kScoring == Scoring::kDot) {
    return fma(q[0], k0, fma(q[1], k1, sum));
  } else if constexpr (kScoring == Scoring::kAdditive) {
    return fma(v[0], sigmoid(-2.0f * (q[0] + k0)), fma(v[1], sigmoid(-2.0f * (q[1] + k1)), sum));
  } else {
    const Floats d0 = denominator(q[0], k0), d1 = denominator(q[1], k1);
    return sum + fma(v[0], d1, v[1] * d0) / (d0 * d1);
  }
}

template <Scoring kScoring, int kRows, int kKeys>
RNNSERVE_INLINE void score_tile(const Block& queries, const float* v, const Block& keys, int key,
                                const Block& scores) {
  Floats sums[kRows][kKeys] = {};
  for (int i = 0; i < keys.width; i += 2 * kLanes) {
    const Floats vs[2] = {load(v + i), load(v + i + kLanes)};
    RNNSERVE_UNROLL for (int r = 0; r < kRows; ++r) {
      RNNSERVE_UNROLL for (int j = 0; j < kKeys; ++j) {
        sums[r][j] = add_terms<kScoring>(sums[r][j], queries[r] + i, vs, keys[key + j] + i);
      }
    }
  }
  RNNSERVE_UNROLL for (int r = 0; r < kRows; ++r) {
    RNNSERVE_UNROLL for (int j = 0; j < kKeys; ++j) {
      scores[r][key + j] = sum_lanes(sums[r][j]) * (kScoring == Scoring::kDot ? 1 : -2);
    }
  }
}

template <Scoring kScoring, int kRows = kGroup>
void score_group(const Block queries, const float* v, const Block keys, const Block scores,
                 const Block soon) {
  if constexpr (kRows > 1) {
    if (queries.rows < kRows)
      return score_group<kScoring, kRows - 1>(queries, v, keys, scores, soon);
  }
  constexpr int kKeys = kRows > 2 || kScoring == Scoring::kAdditive ? 1 : 4 / kRows;
  const auto prefetch = [&soon](int j) {
    for (int i = 0; j < soon.rows && i < soon.width; i += 16) __builtin_prefetch(soon[j] + i, 0, 2);
  };
  int j = 0;
  for (; kKeys > 1 && j + kKeys <= keys.rows; j += kKeys) {
    for (int next = j; next < j + kKeys; ++next) prefetch(next);
    score_tile<kScoring, kRows, kKeys>(queries, v, keys, j, scores);
  }
  for (; j < keys.rows; ++j) {
    prefetch(j);
    score_tile<kScoring, kRows, 1>(queries, v, keys, j, scores);
  }
}

void score(Scoring scoring, const Block& queries, const float* v, const Block& keys,
           const Block& scores, const Block& soon) {
  switch (scoring) {
    case Scoring::kDot: return score_group<Scoring::kDot>(queries, v, keys, scores, soon);
    case Scoring::kAdditive: return score_group<Scoring::kAdditive>(queries, v, keys, scores, soon);
    case Scoring::kFactored: return score_group<Scoring::kFactored>(queries, v, keys, scores, soon);
  }
}

template <int kRows, int kVectors>
RNNSERVE_INLINE void sum_tile(const Block& weights, const Block& values, int column,
                              const Block& y) {
  Floats sums[kRows][kVectors] = {};
  for (int j = 0; j < values.rows; ++j) {
    RNNSERVE_UNROLL for (int r = 0; r < kRows; ++r) {
      RNNSERVE_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = fma(splat(weights[r][j]), load(values[j] + column + v * kLanes), sums[r][v]);
      }
    }
  }
  RNNSERVE_UNROLL for (int r = 0; r < kRows; ++r) {
    RNNSERVE_UNROLL for (int v = 0; v < kVectors; ++v)
        store(y[r] + column + v * kLanes, sums[r][v]);
  }
}

template <int kRows = kGroup>
void sum_group(const Block weights, const Block values, const Block y) {
  if constexpr (kRows > 1) {
    if (weights.rows < kRows) return sum_group<kRows - 1>(weights, values, y);
  }
  constexpr int kVectors = kRows > 2 ? 2 : 8 / kRows;
  int i = 0;
  for (; kVectors > 2 && i + kVectors * kLanes <= values.width; i += kVectors * kLanes) {
    sum_tile<kRows, kVectors>(weights, values, i, y);
  }
  for (; i < values.width; i += 2 * kLanes) sum_tile<kRows, 2>(weights, values, i, y);
}

void weighted_sum(const Block& weights, const Block& values, const Block& y) {
  sum_group(weights, values, y);
}

}  // namespace
}  // namespace rnnserve
