// The gradients of additive scores. Each tanh is computed again, so none has to be stored.
#pragma once

#include "simd/attention.h"

namespace rnnserve {
namespace {

// (1 - tanh(query + key)) / 2 for two vectors. See attention.h for the factored form.
template <Scoring kScoring>
RNNSERVE_INLINE void falling_halves(const Floats* q, const Floats* k, Floats* r) {
  if constexpr (kScoring == Scoring::kAdditive) {
    r[0] = sigmoid(-2.0f * (q[0] + k[0]));
    r[1] = sigmoid(-2.0f * (q[1] + k[1]));
  } else {
    const Floats d0 = denominator(q[0], k[0]), d1 = denominator(q[1], k[1]);
    const Floats shared = 1.0f / (d0 * d1);
    r[0] = shared * d1;
    r[1] = shared * d0;
  }
}

template <Scoring kScoring, int kRows = kGroup>
void gradient_group(const Block queries, const Block keys, const Block by_score,
                    const Block by_query, const Block by_key, float* by_v) {
  if constexpr (kRows > 1) {
    if (queries.rows < kRows) {
      return gradient_group<kScoring, kRows - 1>(queries, keys, by_score, by_query, by_key, by_v);
    }
  }
  for (int i = 0; i < keys.width; i += 2 * kLanes) {
    Floats q[kRows][2], query_sums[kRows][2] = {}, v_sums[2] = {};
    RNNSERVE_UNROLL for (int r = 0; r < kRows; ++r) {
      RNNSERVE_UNROLL for (int h = 0; h < 2; ++h) q[r][h] = load(queries[r] + i + h * kLanes);
    }
    for (int j = 0; j < keys.rows; ++j) {
      const Floats k[2] = {load(keys[j] + i), load(keys[j] + i + kLanes)};
      Floats key_sums[2] = {}, v_terms[2] = {};
      RNNSERVE_UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats given = splat(by_score[r][j]);
        Floats halves[2];
        falling_halves<kScoring>(q[r], k, halves);
        RNNSERVE_UNROLL for (int h = 0; h < 2; ++h) {
          const Floats squashed = fma(splat(-2), halves[h], splat(1));
          const Floats slope = fma(-squashed, squashed, splat(1));
          v_terms[h] = fma(given, squashed, v_terms[h]);
          query_sums[r][h] = fma(given, slope, query_sums[r][h]);
          key_sums[h] = fma(given, slope, key_sums[h]);
        }
      }
      RNNSERVE_UNROLL for (int h = 0; h < 2; ++h) {
        float* sum = by_key[j] + i + h * kLanes;
        store(sum, load(sum) + key_sums[h]);
        v_sums[h] += v_terms[h];
      }
    }
    RNNSERVE_UNROLL for (int h = 0; h < 2; ++h) {
      store(by_v + i + h * kLanes, v_sums[h]);
      RNNSERVE_UNROLL for (int r = 0; r < kRows; ++r) {
        store(by_query[r] + i + h * kLanes, query_sums[r][h]);
      }
    }
  }
}

void score_gradients(Scoring scoring, const Block& queries, const Block& keys,
                     const Block& by_score, const Block& by_query, const Block& by_key,
                     float* by_v) {
  if (scoring == Scoring::kFactored) {
    return gradient_group<Scoring::kFactored>(queries, keys, by_score, by_query, by_key, by_v);
  }
  gradient_group<Scoring::kAdditive>(queries, keys, by_score, by_query, by_key, by_v);
}

}  // namespace
}  // namespace rnnserve
