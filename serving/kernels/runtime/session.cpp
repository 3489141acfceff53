#include "runtime/session.h"

#include "require.h"

namespace rnnserve {

static std::vector<Pool> make_pools(const Program& encoder, const std::vector<const float*>& vs,
                                    int slots) {
  require(!vs.empty() && encoder.outputs.size() >= 2 * vs.size(),
          "the encoder lacks keys or values");
  std::vector<Pool> pools;
  for (size_t p = 0; p < vs.size(); ++p) {
    pools.emplace_back(slots, encoder.outputs[2 * p].width, encoder.outputs[2 * p + 1].width,
                       vs[p]);
  }
  return pools;
}

Session::Session(std::shared_ptr<const Program> encoder, std::shared_ptr<const Program> step,
                 Head head, const std::vector<const float*>& vs,
                 std::shared_ptr<const Shortlist> shortlist, int slots, int rows,
                 std::shared_ptr<Team> team)
    : most_rows_(rows),
      head_(std::move(head)),
      pools_(make_pools(*encoder, vs, slots)),
      encoder_(encoder, pools_, workspace_),
      step_(step, pools_, workspace_),
      output_(head_, step_, shortlist, slots, workspace_) {
  workspace_.team = std::move(team);
  head_.check(*step, pools_.size());
  const size_t states = step->inputs.size(), first = 2 * pools_.size();
  require(rows > 0 && encoder->outputs.size() >= first + states && step->outputs.size() == states,
          "the encoder and the step disagree about the states");
  for (size_t s = 0; s < states; ++s) {
    const int width = step->inputs[s].width;
    require(encoder->outputs[first + s].width == width && step->outputs[s].width == width,
            "the encoder and the step disagree about the states");
    first_states_.emplace_back(slots, width);
  }
  step_.reserve(rows);
}

// `arrivals` are sorted longest first.
void Session::pack(const std::vector<const Arrival*>& arrivals) {
  const size_t inputs = arrivals[0]->inputs.size(), copies = !head_.pointers.empty();
  Batch& batch = sources_;
  batch.tokens.clear();
  batch.positions.clear();
  batch.shared_row.clear();
  batch.slots.clear();
  batch.starts.assign(1, 0);
  for (const Arrival* arrival : arrivals) {
    require(!arrival->source.empty(), "a sentence needs at least one position");
    require(arrival->inputs.size() == inputs && inputs >= copies, "a sentence lacks an input");
    for (const auto& ids : arrival->inputs) {
      require(ids.size() == arrival->source.size(), "an input is not as long as its source");
    }
    batch.slots.push_back(arrival->slot);
  }
  batch.features.assign(inputs - copies, {});
  for (size_t t = 0; t < arrivals[0]->source.size(); ++t) {
    for (size_t i = 0; i < arrivals.size() && t < arrivals[i]->source.size(); ++i) {
      batch.tokens.push_back(arrivals[i]->source[t]);
      batch.positions.push_back(int(t));
      batch.shared_row.push_back(int(i));
      for (size_t f = 0; f < batch.features.size(); ++f) {
        batch.features[f].push_back(arrivals[i]->inputs[f][t]);
      }
    }
    batch.starts.push_back(int(batch.tokens.size()));
  }
}

std::vector<int> Session::admit(std::vector<Arrival> given) {
  if (given.empty()) return {};
  std::vector<const Arrival*> arrivals;
  for (const Arrival& arrival : given) arrivals.push_back(&arrival);
  std::stable_sort(arrivals.begin(), arrivals.end(),
                   [](auto* a, auto* b) { return a->source.size() > b->source.size(); });
  pack(arrivals);
  const Batch& batch = sources_;
  encoder_.reserve(int(batch.tokens.size()));
  encoder_.run(batch);

  const std::vector<View>& outputs = encoder_.program().outputs;
  const size_t first = 2 * pools_.size();
  std::vector<int> verdicts(outputs.size() > first + first_states_.size() ? given.size() : 0);
  for (int i = 0; i < int(arrivals.size()); ++i) {
    const Arrival& arrival = *arrivals[i];
    for (size_t p = 0; p < pools_.size(); ++p) {
      pools_[p].write(
          arrival.slot, int(arrival.source.size()),
          [&](int t) { return encoder_.row(outputs[2 * p], batch.starts[t] + i); },
          [&](int t) { return encoder_.row(outputs[2 * p + 1], batch.starts[t] + i); });
    }
    for (size_t s = 0; s < first_states_.size(); ++s) {
      const View& state = outputs[first + s];
      std::copy_n(encoder_.row(state, i), state.width, first_states_[s][arrival.slot]);
    }
    output_.restrict(arrival.slot, arrival.full_vocabulary ? nullptr : &arrival.source);
    if (!head_.pointers.empty()) output_.set_copy_tokens(arrival.slot, arrival.inputs.back());
    if (verdicts.empty()) continue;
    const float* scores = encoder_.row(outputs.back(), i);
    verdicts[&arrival - given.data()] =
        int(std::max_element(scores, scores + outputs.back().width) - scores);
  }
  return verdicts;
}

void Session::release(int slot) {
  for (Pool& pool : pools_) pool.release(slot);
  output_.restrict(slot, nullptr);
  output_.set_copy_tokens(slot, {});
}

// Gives each distinct parent one shared row.
void Session::plan(const Rows& rows) {
  require(rows.count() <= most_rows_, "a step has more rows than the back end was opened for");
  Batch& batch = frontier_;
  batch.tokens = rows.tokens;
  for (int32_t& token : batch.tokens) {
    if (!head_.pointers.empty() && token >= head_.vocabulary()) token = head_.unknown;
  }
  batch.positions.clear();
  batch.shared_row.clear();
  batch.slots.clear();
  batch.longest = 0;
  parents_.clear();
  for (int r = 0, sentence_start = 0; r < rows.count(); ++r) {
    const int slot = rows.slots[r], parent = rows.parents[r];
    require(parent >= kFirstStep && parent < int(previous_positions_.size()),
            "a parent is not in the last step");
    batch.positions.push_back(parent == kFirstStep ? 0 : previous_positions_[parent] + 1);
    batch.longest = std::max(batch.longest, pools_[0].length(slot));
    if (r > 0 && slot != rows.slots[r - 1]) sentence_start = int(parents_.size());
    const auto found = std::find(parents_.begin() + sentence_start, parents_.end(), parent);
    batch.shared_row.push_back(int(found - parents_.begin()));
    if (found == parents_.end()) {
      parents_.push_back(parent);
      batch.slots.push_back(slot);
    }
  }
}

void Session::gather_states() {
  const Program& program = step_.program();
  for (size_t s = 0; s < first_states_.size(); ++s) {
    for (int p = 0; p < int(parents_.size()); ++p) {
      const float* from = parents_[p] == kFirstStep ? first_states_[s][frontier_.slots[p]]
                                                    : step_.row(program.outputs[s], parents_[p]);
      std::copy_n(from, program.inputs[s].width, step_.row(program.inputs[s], p));
    }
  }
}

Candidates Session::step(const Rows& rows) {
  workspace_.backwards = !workspace_.backwards && rows.count() <= kGroup;
  plan(rows);
  gather_states();
  previous_positions_ = frontier_.positions;
  step_.run(frontier_);

  Candidates candidates = output_.choose(rows, frontier_);
  if (rows.attention) {
    const size_t longest = candidates.attention_width = frontier_.longest;
    const float share = 1.0f / float(head_.shown.size());
    attention_.assign(rows.count() * longest, 0);
    for (const size_t pool : head_.shown) {
      for (int r = 0; r < rows.count(); ++r) {
        const float* weights = step_.weights(pool, frontier_, r);
        for (size_t j = 0; j < longest; ++j) attention_[r * longest + j] += share * weights[j];
      }
    }
    candidates.attention = attention_.data();
  }
  return candidates;
}

}  // namespace rnnserve
