#include "runtime/select.h"

#include <algorithm>

#include "require.h"
#include "simd/dispatch.h"

namespace rnnserve {

int32_t Columns::token(int column) const {
  if (!common) return column;
  return size_t(column) < common->size() ? (*common)[column] : (*own)[column - common->size()];
}

int Columns::column(int32_t token) const {
  if (!common) return token >= 0 && token < count ? token : -1;
  int start = 0;
  for (const std::vector<int32_t>* run : {common, own}) {
    const auto found = std::lower_bound(run->begin(), run->end(), token);
    if (found != run->end() && *found == token) return start + int(found - run->begin());
    start += int(run->size());
  }
  return -1;
}

static void penalise(const Rows& rows, int row, const Columns& columns, float normaliser,
                     float* logits) {
  for (int i = rows.penalty_offsets[row]; i < rows.penalty_offsets[row + 1]; ++i) {
    const int column = columns.column(rows.penalty_tokens[i]);
    require(column >= 0 || columns.common, "a penalised token is outside the vocabulary");
    if (column < 0) continue;
    const float factor = rows.penalty_factors[i];
    float& logit = logits[column];
    logit = std::isinf(factor) ? -INFINITY : normaliser + (logit - normaliser) * factor;
  }
}

// The Gumbel-max draw. Returns -1 if every token is banned.
static int sample(const Columns& columns, const float* logits, double temperature, uint64_t seed) {
  int best;
  if (!kernels().top_k(logits, columns.count, 1, &best)) return -1;
  const double top = logits[best];
  double bar = gumbel(random_bits(seed, columns.token(best)));
  for (int column = 0; column < columns.count; ++column) {
    const uint64_t bits = random_bits(seed, columns.token(column));
    const double scaled = (logits[column] - top) / temperature;
    // The noise is below -log(1 - u), so its leading ones rule out most tokens without a logarithm.
    if (scaled + 0.7 * (__builtin_clzll(~bits | 1) + 1) < bar) continue;
    if (const double key = scaled + gumbel(bits); key > bar) {
      bar = key;
      best = column;
    }
  }
  return best;
}

void select(const Rows& rows, int row, const Columns& columns, float* logits, float normaliser,
            int32_t* tokens, float* log_probabilities) {
  const bool finite = std::isfinite(normaliser);
  int count = 0;
  if (finite && !rows.forced.empty() && rows.forced[row] != kNoToken) {
    tokens[count++] = columns.column(rows.forced[row]);
    require(tokens[0] >= 0, "a forced token is outside the vocabulary");
  } else if (finite) {
    if (!rows.penalty_offsets.empty()) penalise(rows, row, columns, normaliser, logits);
    if (!rows.temperatures.empty() && rows.temperatures[row] > 0) {
      tokens[0] = sample(columns, logits, rows.temperatures[row], rows.seeds[row]);
      count = tokens[0] >= 0;
    } else {
      count = kernels().top_k(logits, columns.count, rows.top_k, tokens);
    }
  }
  for (int i = 0; i < rows.top_k; ++i) {
    log_probabilities[i] = i < count ? logits[tokens[i]] - normaliser : -INFINITY;
    tokens[i] = i < count ? columns.token(tokens[i]) : kNoToken;
  }
  if (!finite) log_probabilities[0] = NAN;
}

}  // namespace rnnserve
