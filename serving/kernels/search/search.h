// The beams of all running sentences, as one batch of rows.
#pragma once

#include "search/beam.h"

namespace rnnserve {

class Search {
 public:
  void add(int slot, SearchSettings settings);
  void remove(int slot);
  Beam& beam(int slot);

  // Sentences may join and leave before `frontier`, but not between it and `advance`.
  Rows& frontier();
  // Returns the slots whose search is done.
  std::vector<int> advance(const Candidates& candidates, size_t rows);

 private:
  std::vector<Beam>::iterator find(int slot);

  std::vector<Beam> beams_;
  Rows frontier_;
  bool awaiting_ = false;
};

}  // namespace rnnserve
