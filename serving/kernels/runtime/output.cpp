#include "runtime/output.h"

#include <numeric>
#include <tuple>

#include "require.h"
#include "runtime/select.h"

namespace rnnserve {

// Logits are made and consumed this many rows at a time, while they are still in the cache.
constexpr int kMostRows = 120;
// With fewer rows than this, another pass over the weights costs more than skipping saves.
constexpr int kLeastWave = 30;

Output::Output(std::shared_ptr<const Matrix> layer, std::shared_ptr<const Shortlist> shortlist,
               int slots, Workspace& workspace)
    : layer_(layer),
      shortlist_(shortlist),
      workspace_(workspace),
      own_(slots),
      inputs_(kMostRows, layer->inputs()),
      logits_(kMostRows, layer->outputs() + kPadding) {
  require(!shortlist || shortlist->output() == layer.get(), "the shortlist is another layer's");
}

void Output::restrict(int slot, const std::vector<int32_t>* source) {
  own_.at(slot).reset();
  if (shortlist_ && source) own_[slot] = shortlist_->own(*source);
}

// Rows go in waves, each sentence's best first, so that later ones can be skipped.
Candidates Output::choose(const Rows& rows, const Block& readouts) {
  require(readouts.width == layer_->inputs(), "the output layer does not fit the step");
  tokens_.assign(size_t(rows.count()) * rows.top_k, kNoToken);
  log_probabilities_.assign(tokens_.size(), -INFINITY);
  ranks_.assign(rows.count(), 0);
  // With a shortlist, a sentence's rows do better to share one pass over its own weights.
  for (int r = 1; !rows.totals.empty() && !shortlist_ && r < rows.count(); ++r) {
    if (rows.slots[r] == rows.slots[r - 1]) ranks_[r] = ranks_[r - 1] + 1;
  }
  order_.resize(rows.count());
  std::iota(order_.begin(), order_.end(), 0);
  std::sort(order_.begin(), order_.end(),
            [this](int a, int b) { return std::pair(ranks_[a], a) < std::pair(ranks_[b], b); });

  for (int next = 0; next < rows.count();) {
    wave_.clear();
    do {
      if (!is_outranked(rows, order_[next])) wave_.push_back(order_[next]);
      ++next;
    } while (next < rows.count() &&
             (int(wave_.size()) < kLeastWave || rows.count() - next < kLeastWave ||
              ranks_[order_[next]] == ranks_[order_[next - 1]]));
    const int size = int(wave_.size()), blocks = (size + kMostRows - 1) / kMostRows;
    for (int block = 0; block < blocks; ++block) {
      const int start = size * block / blocks, end = size * (block + 1) / blocks;
      evaluate(rows, readouts, &wave_[start], end - start);
    }
  }
  return {rows.top_k, tokens_.data(), log_probabilities_.data(), nullptr, 0};
}

// No candidate of a row exceeds the row's total, and a tie goes to the earlier row.
bool Output::is_outranked(const Rows& rows, int row) const {
  int ahead = 0;
  double best = -INFINITY;
  int32_t best_token = kNoToken;
  for (int r = row - ranks_[row]; r < row; ++r) {
    for (size_t at = size_t(r) * rows.top_k, end = at + rows.top_k; at < end; ++at) {
      const double total = rows.totals[r] + log_probabilities_[at];
      if (!(total >= rows.totals[row])) break;
      ++ahead;
      if (total > best) std::tie(best, best_token) = std::pair(total, tokens_[at]);
    }
  }
  return ahead >= rows.top_k || (best_token != kNoToken && best_token == rows.stop_tokens[row]);
}

void Output::evaluate(const Rows& rows, const Block& readouts, const int* which, int count) {
  const auto own = [&](int i) {
    const std::optional<Selection>& selection = own_[rows.slots[which[i]]];
    return selection ? &*selection : nullptr;
  };
  const auto apply = [this](const Matrix& layer, int from, int to, int column) {
    layer.apply(inputs_[from], inputs_.stride(), to - from, logits_[from] + column,
                logits_.stride(), workspace_);
  };
  for (int i = 0; i < count; ++i) std::copy_n(readouts[which[i]], readouts.width, inputs_[i]);
  if (shortlist_) apply(shortlist_->common().layer, 0, count, 0);
  for (int from = 0, to = 0; from < count; from = to) {
    while (to < count && own(to) == own(from)) ++to;
    if (own(from)) {
      apply(own(from)->layer, from, to, shortlist_->common().layer.outputs());
    } else {
      apply(*layer_, from, to, 0);
    }
  }
  for (int i = 0; i < count; ++i) {
    Columns columns{layer_->outputs()};
    if (own(i)) {
      const std::vector<int32_t>& common = shortlist_->common().tokens;
      columns = {int(common.size() + own(i)->tokens.size()), &common, &own(i)->tokens};
    }
    const size_t at = size_t(which[i]) * rows.top_k;
    select(rows, which[i], columns, logits_[i], &tokens_[at], &log_probabilities_[at]);
  }
}

}  // namespace rnnserve
