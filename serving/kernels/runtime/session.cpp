#include "runtime/session.h"

#include "require.h"

namespace rnnserve {

Session::Session(std::shared_ptr<const Program> encoder, std::shared_ptr<const Program> step,
                 std::shared_ptr<const Matrix> output, const float* v,
                 std::shared_ptr<const Shortlist> shortlist, int slots, int rows)
    : most_rows_(rows),
      pool_(slots, encoder->outputs.at(0).width, encoder->outputs.at(1).width, v),
      encoder_(encoder, pool_, workspace_),
      step_(step, pool_, workspace_),
      output_(output, shortlist, slots, workspace_) {
  const size_t states = step->inputs.size();
  require(rows > 0 && encoder->outputs.size() == 2 + states && step->outputs.size() == 1 + states,
          "the encoder and the step disagree about the states");
  for (size_t s = 0; s < states; ++s) {
    const int width = step->inputs[s].width;
    require(encoder->outputs[2 + s].width == width && step->outputs[1 + s].width == width,
            "the encoder and the step disagree about the states");
    first_states_.emplace_back(slots, width);
  }
  step_.reserve(rows);
}

void Session::admit(std::vector<Arrival> arrivals) {
  if (arrivals.empty()) return;
  std::stable_sort(arrivals.begin(), arrivals.end(),
                   [](const auto& a, const auto& b) { return a.source.size() > b.source.size(); });
  require(!arrivals.back().source.empty(), "a sentence needs at least one position");
  Batch& batch = sources_;
  batch.tokens.clear();
  batch.positions.clear();
  batch.shared_row.clear();
  batch.slots.clear();
  batch.starts.assign(1, 0);
  for (const Arrival& arrival : arrivals) batch.slots.push_back(arrival.slot);
  for (size_t t = 0; t < arrivals[0].source.size(); ++t) {
    for (size_t i = 0; i < arrivals.size() && t < arrivals[i].source.size(); ++i) {
      batch.tokens.push_back(arrivals[i].source[t]);
      batch.positions.push_back(int(t));
      batch.shared_row.push_back(int(i));
    }
    batch.starts.push_back(int(batch.tokens.size()));
  }
  encoder_.reserve(int(batch.tokens.size()));
  encoder_.run(batch);

  const std::vector<View>& outputs = encoder_.program().outputs;
  for (int i = 0; i < int(arrivals.size()); ++i) {
    const Arrival& arrival = arrivals[i];
    pool_.write(
        arrival.slot, int(arrival.source.size()),
        [&](int t) { return encoder_.row(outputs[0], batch.starts[t] + i); },
        [&](int t) { return encoder_.row(outputs[1], batch.starts[t] + i); });
    for (size_t s = 0; s < first_states_.size(); ++s) {
      const View& state = outputs[2 + s];
      std::copy_n(encoder_.row(state, i), state.width, first_states_[s][arrival.slot]);
    }
    output_.restrict(arrival.slot, arrival.full_vocabulary ? nullptr : &arrival.source);
  }
}

void Session::release(int slot) {
  pool_.release(slot);
  output_.restrict(slot, nullptr);
}

// Gives each distinct parent one shared row.
void Session::plan(const Rows& rows) {
  require(rows.count() <= most_rows_, "a step has more rows than the back end was opened for");
  Batch& batch = frontier_;
  batch.tokens = rows.tokens;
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
    batch.longest = std::max(batch.longest, pool_.length(slot));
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
      const float* from = parents_[p] == kFirstStep
                              ? first_states_[s][frontier_.slots[p]]
                              : step_.row(program.outputs[1 + s], parents_[p]);
      std::copy_n(from, program.inputs[s].width, step_.row(program.inputs[s], p));
    }
  }
}

Candidates Session::step(const Rows& rows) {
  plan(rows);
  gather_states();
  previous_positions_ = frontier_.positions;
  step_.run(frontier_);

  const View& readout = step_.program().outputs[0];
  Candidates candidates = output_.choose(
      rows, {step_.row(readout, 0), step_.stride(readout), rows.count(), readout.width});
  if (rows.attention) {
    const size_t longest = candidates.attention_width = frontier_.longest;
    attention_.resize(rows.count() * longest);
    for (int r = 0; r < rows.count(); ++r) {
      std::copy_n(step_.weights(frontier_, r), longest, &attention_[r * longest]);
    }
    candidates.attention = attention_.data();
  }
  return candidates;
}

}  // namespace rnnserve
