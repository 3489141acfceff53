// The beams of all running sentences, as one batch of rows, and the loop that advances them.
#pragma once

#include <atomic>
#include <functional>

#include "search/beam.h"

namespace rnnserve {

// Other threads ring it when a loop should come back and look at the queue.
struct Bell {
  std::atomic<uint64_t> rings{0};
};

// A loop always stops when a stream has text. It also stops:
struct Until {
  const Bell* bell;
  uint64_t rings;  // when the bell has more than these
  size_t ends;     // when so many sentences are done
  int patience;    // so many steps after a request has nothing left running
  double seconds;  // after so long
};

class Search {
 public:
  using Step = std::function<Candidates(const Rows&)>;

  // Sentences with the same `request` are waited for together.
  void add(int slot, SearchSettings settings, uint64_t request, bool streamed);
  void remove(int slot);
  Beam& beam(int slot) { return entry(slot).beam; }

  // Steps at least once if it can, and then until there is news. Returns the slots that are done.
  std::vector<int> run(const Step& step, const Until& until);

  size_t steps() const { return steps_; }
  size_t rows() const { return rows_; }

 private:
  struct Entry {
    Beam beam;
    uint64_t request;
    bool streamed;
  };

  std::vector<Entry>::iterator find(int slot);
  Entry& entry(int slot);
  const Rows& frontier();
  bool is_running(uint64_t request) const;

  std::vector<Entry> entries_;
  Rows frontier_;
  std::atomic<size_t> steps_{0}, rows_{0};  // other threads read them
};

}  // namespace rnnserve
