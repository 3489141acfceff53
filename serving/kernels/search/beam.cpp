#include "search/beam.h"

#include <algorithm>
#include <cfloat>

#include "require.h"

namespace rnnserve {

Beam::Beam(int slot, SearchSettings settings) : slot_(slot), settings_(std::move(settings)) {
  const SearchSettings& s = settings_;
  require(s.beam > 0 && s.n_best > 0 && s.max_length > 0 && s.source_length > 0 && s.alpha >= 0,
          "a search's sizes must be positive");
  if (sampling()) settings_.rule = {Ended::kRetired, Stop::kNever, 0, false};
  settings_.attention |= s.coverage_penalty > 0;
  nodes_.push_back({-1, s.start, 0, 0, 0, 0, 0});
  for (int i = 0; i < (sampling() ? s.n_best : 1); ++i) {
    live_.push_back({0, kFirstStep, random_bits(s.seed, i)});
  }
  place_ended_.resize(s.beam);
}

void Beam::add_rows(Rows& frontier) {
  const SearchSettings& s = settings_;
  first_row_ = int(frontier.slots.size());
  // Others that finish with the best have its length, so only coverage could rank them above it.
  const bool best_stops = s.rule.ended == Ended::kReplaced && s.rule.quorum == 1 && s.n_best == 1 &&
                          s.coverage_penalty == 0;
  for (const Live& live : live_) {
    frontier.slots.push_back(slot_);
    frontier.parents.push_back(live.row);
    frontier.tokens.push_back(nodes_[live.node].token);
    frontier.forced.push_back(forcing() ? s.forced[length_] : kNoToken);
    frontier.temperatures.push_back(s.top_k ? 0 : s.temperature);  // `draw` samples a top-k
    frontier.seeds.push_back(random_bits(live.seed, length_));
    frontier.totals.push_back(sampling() ? NAN : nodes_[live.node].total);
    frontier.stop_tokens.push_back(best_stops ? s.end : kNoToken);
    if (!forcing()) add_penalties(live.node, frontier);
    frontier.penalty_offsets.push_back(int(frontier.penalty_tokens.size()));
  }
  frontier.top_k = std::max(frontier.top_k, sampling() ? s.top_k : s.beam);
  frontier.attention |= s.attention;
}

void Beam::add_penalties(int node, Rows& frontier) const {
  const SearchSettings& s = settings_;
  std::vector<int32_t>& tokens = frontier.penalty_tokens;
  const size_t start = tokens.size();
  const auto add = [&](int32_t token, float factor) {
    if (std::find(tokens.begin() + start, tokens.end(), token) != tokens.end()) return;
    tokens.push_back(token);
    frontier.penalty_factors.push_back(factor);
  };
  for (const int32_t token : s.banned) add(token, INFINITY);
  if (length_ < s.min_length) add(s.end, INFINITY);
  // A token is banned if the n - 1 before its earlier use equal the last n - 1.
  for (int used = node; s.no_repeat_ngram > 0 && used > 0; used = nodes_[used].parent) {
    int matched = 0;
    for (int a = nodes_[used].parent, b = node;
         matched < s.no_repeat_ngram - 1 && a > 0 && nodes_[a].token == nodes_[b].token;
         a = nodes_[a].parent, b = nodes_[b].parent) {
      ++matched;
    }
    if (matched == s.no_repeat_ngram - 1) add(nodes_[used].token, INFINITY);
  }
  for (int used = node; s.repetition_penalty != 1 && used > 0; used = nodes_[used].parent) {
    add(nodes_[used].token, s.repetition_penalty);
  }
}

void Beam::advance(const Candidates& candidates) {
  require(!settings_.attention ||
              (candidates.attention && candidates.attention_width >= settings_.source_length),
          "the candidates lack the attention weights that were asked for");
  for (size_t i = 0; i < live_.size(); ++i) {
    if (std::isnan(candidates.log_probabilities[(first_row_ + i) * candidates.top_k])) {
      finished_.clear();
      live_.clear();
      return;
    }
  }
  extensions_.clear();
  sampling() ? draw(candidates) : rank(candidates);
  if (extensions_.empty() && !sampling()) {  // every token is banned
    for (const Live& live : live_) {
      if (!nodes_[live.node].ends) finish(live.node, length_);
    }
  }
  extend(candidates);
  const auto hopeful = [this](const Live& live) { return can_still_win(live.node); };
  if (rule_stops() || std::none_of(live_.begin(), live_.end(), hopeful)) live_.clear();
}

void Beam::rank(const Candidates& candidates) {
  const int retired = settings_.rule.ended == Ended::kRetired ? int(finished_.size()) : 0;
  const int width = settings_.beam - retired;
  for (int i = 0; i < int(live_.size()); ++i) {
    const size_t row = size_t(first_row_ + i) * candidates.top_k;
    for (int j = 0; j < std::min(width, candidates.top_k); ++j) {
      if (candidates.tokens[row + j] == kNoToken) break;
      const double total = nodes_[live_[i].node].total + candidates.log_probabilities[row + j];
      const auto worse = [total](const Extension& other) { return other.total < total; };
      const auto place = std::find_if(extensions_.begin(), extensions_.end(), worse);
      if (place - extensions_.begin() == width) break;
      extensions_.insert(place, {total, i, j});
      if (int(extensions_.size()) > width) extensions_.pop_back();
    }
  }
}

void Beam::draw(const Candidates& candidates) {
  const int choices = std::clamp(settings_.top_k, 1, candidates.top_k);
  for (int i = 0; i < int(live_.size()); ++i) {
    const size_t row = size_t(first_row_ + i) * candidates.top_k;
    const float* log_probabilities = candidates.log_probabilities + row;
    const uint64_t seed = random_bits(live_[i].seed, length_);
    int best = -1;
    double bar = -INFINITY;
    for (int j = 0; j < choices && candidates.tokens[row + j] != kNoToken; ++j) {
      const double key = double(log_probabilities[j]) / settings_.temperature +
                         gumbel(random_bits(seed, candidates.tokens[row + j]));
      if (key > bar) {
        bar = key;
        best = j;
      }
    }
    if (best < 0) {
      finish(live_[i].node, length_);
    } else {
      extensions_.push_back({nodes_[live_[i].node].total + log_probabilities[best], i, best});
    }
  }
}

void Beam::extend(const Candidates& candidates) {
  const SearchSettings& s = settings_;
  const int first_attention = int(attention_.size() / s.source_length);
  for (size_t i = 0; s.attention && i < live_.size(); ++i) {
    const float* row = candidates.attention + (first_row_ + i) * candidates.attention_width;
    attention_.insert(attention_.end(), row, row + s.source_length);
  }
  if (s.rule.stop == Stop::kAllPlaces && !forcing()) {  // a place that nothing fills has ended
    std::fill(place_ended_.begin() + extensions_.size(), place_ended_.end(), true);
  }
  ++length_;
  previous_.swap(live_);
  live_.clear();
  for (size_t place = 0; place < extensions_.size(); ++place) {
    const auto [total, from, rank] = extensions_[place];
    const size_t at = size_t(first_row_ + from) * candidates.top_k + rank;
    const int parent = previous_[from].node, node = int(nodes_.size());
    const int earlier_ends = nodes_[parent].ends, ends = candidates.tokens[at] == s.end;
    nodes_.push_back({parent, candidates.tokens[at], candidates.log_probabilities[at],
                      first_attention + from, total, earlier_ends + ends,
                      earlier_ends ? nodes_[parent].first_end : node});
    collect(node, place);
    if (!ends || s.rule.ended == Ended::kCompetes) {
      live_.push_back({node, first_row_ + from, previous_[from].seed});
    }
  }
}

// Notes an end in this place of the ranking, and finishes the hypothesis if the rule says so.
void Beam::collect(int node, size_t place) {
  const Rule& rule = settings_.rule;
  const bool ends = nodes_[node].token == settings_.end;
  if (place == 0) best_ended_ = ends || (best_ended_ && rule.stop == Stop::kBestHasEnded);
  if (ends && rule.stop == Stop::kAllPlaces) place_ended_[place] = true;

  const bool due = ends || length_ == settings_.max_length;
  if (rule.finishes_places) {
    const bool marked = rule.stop == Stop::kAllPlaces ? place_ended_[place] : best_ended_;
    if ((due || marked) && can_finish(node)) finish(node, length_);
  } else if (due && can_finish(nodes_[node].parent)) {
    finish(node, length_);
  }
}

bool Beam::rule_stops() const {
  const Rule& rule = settings_.rule;
  if (length_ == settings_.max_length) return true;
  switch (rule.stop) {
    case Stop::kNever: return false;
    case Stop::kAllPlaces: return std::count(place_ended_.begin(), place_ended_.end(), false) == 0;
    default: return best_ended_ && int(finished_.size()) >= rule.quorum;
  }
}

bool Beam::can_finish(int node) const {
  return nodes_[node].ends <= (settings_.rule.finishes_places ? 1 : 0);
}

// A total only falls, and its divisor only grows. So stopping once no hypothesis can reach the
// n best gives the output that the rule would give.
bool Beam::can_still_win(int node) const {
  if (!can_finish(node)) return false;
  if (int(finished_.size()) < settings_.n_best) return true;
  const double ceiling = nodes_[node].total / length_penalty(settings_.max_length);
  return ceiling >= finished_[settings_.n_best - 1].score;
}

double Beam::length_penalty(int length) const {
  const double m = std::max(1, length + settings_.length_offset);
  return std::pow(settings_.wu ? (5 + m) / 6 : m, settings_.alpha);
}

void Beam::finish(int node, int length) {
  double score = nodes_[node].total / length_penalty(length);
  if (settings_.coverage_penalty > 0) {
    const std::vector<float> attention = trace(node, 0).attention;
    for (int j = 0; j < settings_.source_length; ++j) {
      double coverage = 0;
      for (size_t i = j; i < attention.size(); i += settings_.source_length)
        coverage += attention[i];
      score += settings_.coverage_penalty * std::log(std::clamp<double>(coverage, FLT_MIN, 1));
    }
  }
  const auto worse = [score](const Finished& other) { return other.score < score; };
  finished_.insert(std::find_if(finished_.begin(), finished_.end(), worse), {cut(node), score});
}

DecodedHypothesis Beam::trace(int node, int after) const {
  std::vector<const Node*> chain;
  for (int at = node; at > after; at = nodes_[at].parent) chain.push_back(&nodes_[at]);
  DecodedHypothesis hypothesis;
  hypothesis.log_probability = nodes_[node].total;
  for (auto step = chain.rbegin(); step != chain.rend(); ++step) {
    hypothesis.tokens.push_back((*step)->token);
    hypothesis.log_probabilities.push_back((*step)->log_probability);
    if (!settings_.attention) continue;
    const auto row = attention_.begin() + size_t((*step)->attention) * settings_.source_length;
    hypothesis.attention.insert(hypothesis.attention.end(), row, row + settings_.source_length);
  }
  return hypothesis;
}

std::vector<DecodedHypothesis> Beam::hypotheses() const {
  std::vector<DecodedHypothesis> hypotheses;
  for (int i = 0; i < std::min(settings_.n_best, int(finished_.size())); ++i) {
    hypotheses.push_back(trace(finished_[i].node, 0));
    hypotheses.back().score = finished_[i].score;
  }
  return hypotheses;
}

DecodedHypothesis Beam::take_certain() {
  // Of the finished hypotheses only the best can win; of the live ones, any that can finish.
  int shared = finished_.empty() ? -1 : finished_[0].node;
  for (const Live& live : live_) {
    if (!can_finish(live.node)) continue;
    int other = cut(live.node);
    if (shared < 0) shared = other;
    while (shared != other) {
      int& later = shared > other ? shared : other;
      later = nodes_[later].parent;
    }
  }
  const int before = certain_;
  certain_ = std::max(shared, certain_);
  return trace(certain_, before);
}

}  // namespace rnnserve
