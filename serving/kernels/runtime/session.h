// One thread's native back end: its own pool and buffers, over weights that all threads share.
#pragma once

#include "runtime/output.h"
#include "runtime/program.h"
#include "step.h"

namespace rnnserve {

struct Arrival {
  int slot;
  std::vector<int32_t> source;
  bool full_vocabulary;
  std::vector<std::vector<int32_t>> inputs;  // each feature, and then any copy tokens
};

class Session {
 public:
  // The encoder gives each pool's keys and values, the states, and any scores of classes. The step
  // takes states, and gives the next ones. Each pool's `v`, `shortlist` and `team` may be null.
  Session(std::shared_ptr<const Program> encoder, std::shared_ptr<const Program> step, Head head,
          const std::vector<const float*>& vs, std::shared_ptr<const Shortlist> shortlist,
          int slots, int rows, std::shared_ptr<Team> team);
  Session(const Session&) = delete;

  // Returns each one's class, if the encoder has classes.
  std::vector<int> admit(std::vector<Arrival> arrivals);
  Candidates step(const Rows& rows);
  void release(int slot);

  Team* team() const { return workspace_.team.get(); }

 private:
  void pack(const std::vector<const Arrival*>& arrivals);
  void plan(const Rows& rows);
  void gather_states();

  int most_rows_;
  Head head_;
  std::vector<Pool> pools_;
  Workspace workspace_;
  Machine encoder_, step_;
  Output output_;
  Batch sources_, frontier_;
  std::vector<int32_t> previous_positions_;  // by row of the last step
  std::vector<int32_t> parents_;             // by shared row
  std::vector<Buffer<float>> first_states_;  // by state, then slot
  std::vector<float> attention_;
};

}  // namespace rnnserve
