#include "search/search.h"

#include <algorithm>
#include <chrono>

#include "require.h"

namespace rnnserve {

std::vector<Search::Entry>::iterator Search::find(int slot) {
  return std::find_if(entries_.begin(), entries_.end(),
                      [slot](auto& e) { return e.beam.slot() == slot; });
}

Search::Entry& Search::entry(int slot) {
  const auto found = find(slot);
  require(found != entries_.end(), "the slot holds no sentence");
  return *found;
}

void Search::add(int slot, SearchSettings settings, uint64_t request, bool streamed) {
  require(find(slot) == entries_.end(), "the slot is in use");
  entries_.push_back({Beam(slot, std::move(settings)), request, streamed});
}

void Search::remove(int slot) {
  if (const auto found = find(slot); found != entries_.end()) entries_.erase(found);
}

const Rows& Search::frontier() {
  Rows& rows = frontier_;
  rows.each_column([](const char*, auto& column) { column.clear(); });
  rows.top_k = 1;
  rows.attention = false;
  rows.penalty_offsets.push_back(0);
  bool forcing = false, sampling = false;
  for (auto& [beam, request, streamed] : entries_) {
    if (beam.done()) continue;
    beam.add_rows(rows);
    forcing |= beam.forcing();
    sampling |= beam.sampling();
  }
  if (!forcing) rows.forced.clear();
  if (rows.penalty_tokens.empty()) rows.penalty_offsets.clear();
  if (!sampling) rows.temperatures.clear(), rows.seeds.clear();
  if (rows.top_k == 1) rows.totals.clear(), rows.stop_tokens.clear();
  return frontier_;
}

bool Search::is_running(uint64_t request) const {
  const auto runs = [request](const Entry& e) { return e.request == request && !e.beam.done(); };
  return std::any_of(entries_.begin(), entries_.end(), runs);
}

std::vector<int> Search::run(const Step& step, const Until& until) {
  using Clock = std::chrono::steady_clock;
  const auto start = Clock::now();
  std::vector<int> done;
  int waited = 0;
  for (bool news = false; !news;) {
    if (const Rows& rows = frontier(); rows.count()) {
      const Candidates candidates = step(rows);
      require(candidates.top_k >= rows.top_k, "the candidates do not answer the frontier");
      for (Entry& each : entries_) {
        if (!each.beam.done()) each.beam.advance(candidates);
      }
      ++steps_;
      rows_ += rows.count();
    }
    done.clear();
    bool answered = false;
    for (const auto& [beam, request, streamed] : entries_) {
      if (beam.done()) done.push_back(beam.slot());
      news = news || (streamed && (beam.done() || beam.has_certain()));
      answered = answered || (beam.done() && !is_running(request));
    }
    news = news || (answered && waited++ >= until.patience) ||
           done.size() >= std::min(until.ends, entries_.size()) ||
           until.bell->rings != until.rings ||
           std::chrono::duration<double>(Clock::now() - start).count() >= until.seconds;
  }
  return done;
}

}  // namespace rnnserve
