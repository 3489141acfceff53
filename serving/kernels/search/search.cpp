#include "search/search.h"

#include <algorithm>

#include "require.h"

namespace rnnserve {

std::vector<Beam>::iterator Search::find(int slot) {
  return std::find_if(beams_.begin(), beams_.end(), [slot](auto& b) { return b.slot() == slot; });
}

void Search::add(int slot, SearchSettings settings) {
  require(find(slot) == beams_.end(), "the slot is in use");
  beams_.emplace_back(slot, std::move(settings));
  awaiting_ = false;
}

void Search::remove(int slot) {
  if (const auto found = find(slot); found != beams_.end()) beams_.erase(found);
}

Beam& Search::beam(int slot) {
  const auto found = find(slot);
  require(found != beams_.end(), "the slot holds no sentence");
  return *found;
}

Rows& Search::frontier() {
  Rows& rows = frontier_;
  rows.each_column([](const char*, auto& column) { column.clear(); });
  rows.top_k = 1;
  rows.attention = false;
  rows.penalty_offsets.push_back(0);
  bool forcing = false, sampling = false;
  for (Beam& beam : beams_) {
    beam.add_rows(rows);
    forcing |= beam.forcing();
    sampling |= beam.sampling();
  }
  if (!forcing) rows.forced.clear();
  if (rows.penalty_tokens.empty()) rows.penalty_offsets.clear();
  if (!sampling) rows.temperatures.clear(), rows.seeds.clear();
  if (rows.top_k == 1) rows.totals.clear(), rows.stop_tokens.clear();
  awaiting_ = true;
  return frontier_;
}

std::vector<int> Search::advance(const Candidates& candidates, size_t rows) {
  require(awaiting_ && rows == frontier_.slots.size() && candidates.top_k >= frontier_.top_k,
          "the candidates do not answer the frontier");
  awaiting_ = false;
  std::vector<int> done;
  for (Beam& beam : beams_) {
    if (!beam.done()) beam.advance(candidates);
    if (beam.done()) done.push_back(beam.slot());
  }
  return done;
}

}  // namespace rnnserve
