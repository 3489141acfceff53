// Spare cores that help a session with its large products, while there are fewer sentences than
// threads. Helpers sleep unless there has just been work.
#pragma once

#include <atomic>
#include <functional>
#include <memory>

namespace rnnserve {

class Team {
 public:
  // Counts a session as holding a core.
  struct Member {
    explicit Member(Team* team) : team(team) {
      if (team) ++team->members_;
    }
    Member(const Member&) = delete;
    ~Member() {
      if (team) --team->members_;
    }
    Team* team;
  };

  explicit Team(int threads);
  ~Team();

  // Calls `work` with each of 0 to `parts`, and returns when all are done. It must not throw.
  // The caller takes parts too, so a helper that is late costs nothing.
  void share(int parts, const std::function<void(int)>& work);

 private:
  struct Crew;

  const int threads_;
  std::atomic<int> members_{0};
  std::atomic<bool> taken_{false};  // one product at a time
  std::unique_ptr<Crew> crew_;
};

}  // namespace rnnserve
