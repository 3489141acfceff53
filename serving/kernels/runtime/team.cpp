#include "runtime/team.h"

#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace rnnserve {

// Longer than the work between two products, and too short to matter once a sentence is done.
constexpr std::chrono::microseconds kWatch(300);

struct Team::Crew {
  const pid_t process = getpid();
  std::vector<std::thread> threads;
  std::mutex mutex;
  std::condition_variable woken;
  bool stopping = false;
  const std::function<void(int)>* work = nullptr;
  std::atomic<int> untaken{0}, undone{0}, wanted{0}, asleep{0};

  explicit Crew(int helpers) {
    try {
      for (int i = 0; i < helpers; ++i) threads.emplace_back([this, i] { help(i); });
    } catch (const std::system_error&) {  // fewer helpers do the same work
    }
  }

  ~Crew() {
    {
      const std::lock_guard<std::mutex> lock(mutex);
      stopping = true;
    }
    woken.notify_all();
    for (std::thread& thread : threads) thread.join();
  }

  bool take_part() {
    int part = untaken;
    while (part > 0 && !untaken.compare_exchange_weak(part, part - 1)) {
    }
    if (part <= 0) return false;
    (*work)(part - 1);
    --undone;
    return true;
  }

  void help(int number) {
    using Clock = std::chrono::steady_clock;
    for (;;) {
      for (auto until = Clock::now() + kWatch; number < wanted && Clock::now() < until;) {
        if (take_part()) {
          until = Clock::now() + kWatch;
        } else {
          std::this_thread::yield();
        }
      }
      std::unique_lock<std::mutex> lock(mutex);
      ++asleep;
      woken.wait(lock, [&] { return stopping || (untaken > 0 && number < wanted); });
      --asleep;
      if (stopping) return;
    }
  }
};

Team::Team(int threads) : threads_(threads) {}

// A forked child has none of the crew's threads, and its lock may be held for ever.
Team::~Team() {
  if (crew_ && crew_->process != getpid()) static_cast<void>(crew_.release());
}

void Team::share(int parts, const std::function<void(int)>& work) {
  const int spare = threads_ - std::max(members_.load(), 1);
  if (spare <= 0 || taken_.exchange(true)) {
    for (int part = 0; part < parts; ++part) work(part);
    return;
  }
  if (crew_ && crew_->process != getpid()) static_cast<void>(crew_.release());
  if (!crew_) crew_ = std::make_unique<Crew>(threads_ - 1);
  Crew& crew = *crew_;
  crew.work = &work;
  crew.wanted = std::min(spare, parts - 1);
  crew.undone = parts;
  crew.untaken = parts;
  if (crew.asleep > threads_ - 1 - crew.wanted) {
    const std::lock_guard<std::mutex> lock(crew.mutex);
    crew.woken.notify_all();
  }
  while (crew.take_part()) {
  }
  while (crew.undone > 0) std::this_thread::yield();
  taken_ = false;
}

}  // namespace rnnserve
