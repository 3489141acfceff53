// Beam bookkeeping. Its calls take microseconds, so they keep the GIL.
#include "search/search.h"

#include "bindings/arrays.h"

namespace rnnserve {
namespace {

// The arguments of Python's `Rows`.
nb::dict frontier(Search& search) {
  Rows& rows = search.frontier();
  nb::dict fields;
  fields["top_k"] = rows.top_k;
  fields["attention"] = rows.attention;
  rows.each_column([&](const char* name, const auto& column) {
    if (!column.empty()) fields[name] = numpy_copy(column);
  });
  return fields;
}

std::vector<int> advance(Search& search, Array<const int32_t, 2> tokens,
                         FloatArray<2> log_probabilities, std::optional<FloatArray<2>> attention) {
  const size_t rows = tokens.shape(0);
  require(log_probabilities.shape(0) == rows && log_probabilities.shape(1) == tokens.shape(1) &&
              (!attention || attention->shape(0) == rows),
          "the arrays of the candidates differ in shape");
  return search.advance(
      {size_of(tokens, 1), tokens.data(), log_probabilities.data(),
       attention ? attention->data() : nullptr, attention ? size_of(*attention, 1) : 0},
      rows);
}

nb::object attention_of(const DecodedHypothesis& hypothesis, const SearchSettings& s) {
  if (!s.attention || hypothesis.attention.size() < hypothesis.tokens.size()) return nb::none();
  return numpy_copy(hypothesis.attention.data(),
                    {hypothesis.tokens.size(), size_t(s.source_length)});
}

// For each, the fields of Python's `DecodedHypothesis`.
nb::list hypotheses(Search& search, int slot) {
  const Beam& beam = search.beam(slot);
  nb::list all;
  for (const DecodedHypothesis& hypothesis : beam.hypotheses()) {
    const bool ended =
        !hypothesis.tokens.empty() && hypothesis.tokens.back() == beam.settings().end;
    all.append(nb::make_tuple(hypothesis.tokens, hypothesis.log_probabilities,
                              hypothesis.log_probability, hypothesis.score, ended,
                              attention_of(hypothesis, beam.settings())));
  }
  return all;
}

nb::tuple take_certain(Search& search, int slot) {
  Beam& beam = search.beam(slot);
  const DecodedHypothesis hypothesis = beam.take_certain();
  return nb::make_tuple(hypothesis.tokens, attention_of(hypothesis, beam.settings()));
}

}  // namespace

void bind_search(nb::module_& module) {
  using Ids = std::vector<int32_t>;
  nb::enum_<Ended>(module, "Ended")
      .value("REPLACED", Ended::kReplaced)
      .value("COMPETES", Ended::kCompetes)
      .value("RETIRED", Ended::kRetired);
  nb::enum_<Stop>(module, "Stop")
      .value("BEST_ENDS", Stop::kBestEnds)
      .value("BEST_HAS_ENDED", Stop::kBestHasEnded)
      .value("ALL_PLACES", Stop::kAllPlaces)
      .value("NEVER", Stop::kNever);
  nb::class_<Rule>(module, "Rule")
      .def(nb::init<Ended, Stop, int, bool>(), "ended"_a, "stop"_a, "quorum"_a = 0,
           "finishes_places"_a = false);
  nb::class_<SearchSettings>(module, "SearchSettings")
      .def(nb::init<Rule, int32_t, int32_t, Ids, Ids, int, int, int, int, int, bool, double, int,
                    double, float, int, float, int, uint64_t, bool>(),
           "rule"_a, "start"_a, "end"_a, "banned"_a, "forced"_a, "source_length"_a, "beam"_a,
           "n_best"_a, "min_length"_a, "max_length"_a, "wu"_a, "alpha"_a, "length_offset"_a,
           "coverage_penalty"_a, "repetition_penalty"_a, "no_repeat_ngram"_a, "temperature"_a,
           "top_k"_a, "seed"_a, "attention"_a)
      .def_prop_ro("rows", &SearchSettings::rows)
      .def_prop_ro("replays", &SearchSettings::replays)
      .def_ro("min_length", &SearchSettings::min_length)
      .def_ro("max_length", &SearchSettings::max_length);
  nb::class_<Search>(module, "Search")
      .def(nb::init<>())
      .def("add", &Search::add)
      .def("remove", &Search::remove)
      .def("frontier", frontier)
      .def("advance", advance, "tokens"_a, "log_probabilities"_a, "attention"_a.none())
      .def("hypotheses", hypotheses)
      .def("take_certain", take_certain);
}

}  // namespace rnnserve
