#include "runtime/shortlist.h"

#include "require.h"

namespace rnnserve {

static std::vector<int32_t> joined(std::vector<int32_t> first, const std::vector<int32_t>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Shortlist::Shortlist(std::shared_ptr<const Matrix> output, std::vector<int32_t> common,
                     std::vector<int32_t> offsets, std::vector<int32_t> targets)
    : output_(std::move(output)),
      rows_(output_->rows_of(joined(common, targets))),
      common_(choose(std::move(common))),
      offsets_(std::move(offsets)),
      targets_(std::move(targets)) {
  require(!common_.tokens.empty(), "a shortlist needs common tokens");
  require(!offsets_.empty() && offsets_.front() == 0 &&
              size_t(offsets_.back()) == targets_.size() &&
              std::is_sorted(offsets_.begin(), offsets_.end()),
          "a shortlist's offsets do not fit its targets");
}

Selection Shortlist::choose(std::vector<int32_t> tokens) const {
  std::sort(tokens.begin(), tokens.end());
  tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
  return {tokens, output_->subset(tokens, rows_)};
}

Selection Shortlist::own(const std::vector<int32_t>& source) const {
  std::vector<int32_t> tokens;
  for (const int32_t word : source) {
    require(word >= 0 && size_t(word) + 1 < offsets_.size(), "a token is outside the shortlist");
    for (int i = offsets_[word]; i < offsets_[word + 1]; ++i) {
      if (!std::binary_search(common_.tokens.begin(), common_.tokens.end(), targets_[i])) {
        tokens.push_back(targets_[i]);
      }
    }
  }
  return choose(std::move(tokens));
}

}  // namespace rnnserve
