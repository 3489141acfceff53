// From one row's logits to its candidates: constraints and top-k.
#pragma once

#include <vector>

#include "step.h"

namespace rnnserve {

// Which token each logit belongs to: all of the vocabulary, or a shortlist in two sorted runs.
struct Columns {
  int count;
  const std::vector<int32_t>*common = nullptr, *own = nullptr;

  int32_t token(int column) const;
  int column(int32_t token) const;  // -1 if it has none
};

// Overwrites the padded `logits`, and fills `rows.top_k` tokens and log-probabilities, which are
// the logits less `normaliser`.
void select(const Rows& rows, int row, const Columns& columns, float* logits, float normaliser,
            int32_t* tokens, float* log_probabilities);

}  // namespace rnnserve
