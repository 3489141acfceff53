// A lexical shortlist: common tokens, plus those that each source token tends to bring.
//
// A sentence's list depends on its own source alone, and so not on its batch.
#pragma once

#include "runtime/matrix.h"

namespace rnnserve {

struct Selection {
  std::vector<int32_t> tokens;  // sorted
  Matrix layer;                 // the output layer's rows for them
};

class Shortlist {
 public:
  // Source token s brings `targets[offsets[s]]` up to `targets[offsets[s + 1]]`.
  Shortlist(std::shared_ptr<const Matrix> output, std::vector<int32_t> common,
            std::vector<int32_t> offsets, std::vector<int32_t> targets);

  const Selection& common() const { return common_; }
  Selection own(const std::vector<int32_t>& source) const;  // without the common ones
  const Matrix* output() const { return output_.get(); }

 private:
  Selection choose(std::vector<int32_t> tokens) const;

  std::shared_ptr<const Matrix> output_;
  Buffer<uint32_t> rows_;
  Selection common_;
  std::vector<int32_t> offsets_, targets_;
};

}  // namespace rnnserve
