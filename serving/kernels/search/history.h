// What the repetition and coverage options need to know of one hypothesis's past.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <vector>

namespace rnnserve {

class History {
 public:
  // `ngram` is the length of a run of tokens that may not come twice, or zero.
  void append(int32_t token, int ngram) {
    tokens_.push_back(token);
    if (ngram < 2) return;
    matches_.push_back(0);
    for (size_t i = tokens_.size() - 1; i > 0; --i) {
      matches_[i] = tokens_[i - 1] == token ? matches_[i - 1] + 1 : 0;
    }
  }

  void attend(const float* weights, int count) {
    coverage_.resize(count);
    for (int j = 0; j < count; ++j) coverage_[j] += weights[j];
  }

  const std::vector<int32_t>& tokens() const { return tokens_; }

  // Whether saying token `i` again would repeat an n-gram.
  bool would_repeat(size_t i, int ngram) const { return ngram == 1 || matches_[i] >= ngram - 1; }

  double log_coverage(int j) const {
    return std::log(std::clamp<double>(coverage_.empty() ? 0 : coverage_[j], FLT_MIN, 1));
  }

 private:
  std::vector<int32_t> tokens_;
  std::vector<int> matches_;      // how many of the tokens before each equal the last ones
  std::vector<double> coverage_;  // the attention that each source token has had
};

}  // namespace rnnserve
