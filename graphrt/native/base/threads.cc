#include "base/threads.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "base/system.h"

namespace graphrt {
namespace {

constexpr auto kSpin = std::chrono::microseconds(1000);

std::atomic<int> default_threads = 1;
std::atomic<bool> resting = false;
thread_local int chosen_threads = 0;
thread_local bool inside_job = false;

// All that a helper must know to join a job, in one atomic word. No helper joins a job of width 0.
struct State {
  uint32_t job;
  uint16_t width, helpers_inside;
};

// The items that a thread has left, in one atomic word.
struct alignas(8) Stretch {
  uint32_t next, end;
};

class Pool {
 public:
  bool try_run(Index count, int width, void (*task)(const void*, Claims&), const void* context) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    width_ = hire(width - 1) + 1, task_ = task, context_ = context;
    for (int i = 0; i < width_; i++) {
      seats_[i].left.store({uint32_t(count * i / width_), uint32_t(count * (i + 1) / width_)},
                           std::memory_order_relaxed);
    }
    open();
    work(0);
    close();
    std::exception_ptr error = std::exchange(error_, nullptr);
    busy_.store(false, std::memory_order_release);
    if (error) std::rethrow_exception(error);
    return true;
  }

  Range take(int seat, Index most, Index least) {
    std::atomic<Stretch>& own = seats_[seat].left;
    for (Stretch left = own.load(std::memory_order_relaxed);;) {
      if (left.next == left.end && !take_over(seat, left)) return {};
      const Index wanted = width_ > 1 ? std::max<Index>(ceil_div(left.end - left.next, 2), least) : most;
      const Index last = std::min<Index>({left.next + wanted, left.next - left.next % most + most, left.end});
      if (own.compare_exchange_weak(left, {uint32_t(last), left.end}, std::memory_order_relaxed))
        return {left.next, last};
    }
  }

 private:
  struct alignas(64) Seat {
    std::atomic<Stretch> left;
    alignas(64) std::atomic<bool> asleep;
    std::condition_variable wake;
  };

  // Start helpers until there are `wanted`, or the system has no more.
  int hire(int wanted) {
    try {
      for (; helpers_ < wanted; helpers_++) without_signals(start_helper, this);
    } catch (const std::system_error&) {
    }
    return std::min(helpers_, wanted);
  }

  static void start_helper(void* context) {
    Pool* pool = static_cast<Pool*>(context);
    std::thread(&Pool::serve, pool, pool->helpers_ + 1).detach();
  }

  void open() {
    if (resting.load(std::memory_order_relaxed)) resting = false;
    state_.store({++jobs_, static_cast<uint16_t>(width_), 0});
    for (int i = 1; i < width_; i++) {
      if (seats_[i].asleep.exchange(false)) {
        std::lock_guard lock(mutex_);
        seats_[i].wake.notify_one();
      }
    }
  }

  // Wait only for the helpers that have begun.
  void close() {
    State state = state_.load();
    while (!state_.compare_exchange_weak(state, {state.job, 0, state.helpers_inside})) relax();
    for (int spins = 0; state_.load().helpers_inside; spins++) spins < 4096 ? relax() : std::this_thread::yield();
  }

  // Move the second half of another thread's stretch to this seat, which has none left.
  bool take_over(int seat, Stretch& taken) {
    for (int turn = 1; turn < width_; turn++) {
      std::atomic<Stretch>& other = seats_[(seat + turn) % width_].left;
      for (Stretch left = other.load(std::memory_order_relaxed); left.next < left.end;) {
        taken = {left.next + (left.end - left.next) / 2, left.end};
        if (!other.compare_exchange_weak(left, {left.next, taken.next}, std::memory_order_relaxed)) continue;
        seats_[seat].left.store(taken, std::memory_order_relaxed);
        return true;
      }
    }
    return false;
  }

  void work(int seat) {
    inside_job = true;
    try {
      Claims claims{0, 0, seat};
      task_(context_, claims);
    } catch (...) {
      std::lock_guard lock(mutex_);
      error_ = std::current_exception();
    }
    inside_job = false;
  }

  void serve(int seat) {
    std::fesetenv(FE_DFL_ENV);  // The thread that hired this one may be XLA's, which flushes subnormal numbers.
    for (uint32_t done = 0;;) {
      State state = await_job(seat, done);
      if (!state_.compare_exchange_weak(state, {state.job, state.width, uint16_t(state.helpers_inside + 1)})) continue;
      work(seat);
      done = state.job;
      state = state_.load();
      while (!state_.compare_exchange_weak(state, {state.job, state.width, uint16_t(state.helpers_inside - 1)}))
        relax();
    }
  }

  State await_job(int seat, uint32_t done) {
    auto wanted = [&](State state) { return state.job != done && seat < state.width; };
    for (;;) {
      const auto since = std::chrono::steady_clock::now();
      do {
        for (int spins = 0; spins < 64; spins++, relax()) {
          if (State state = state_.load(std::memory_order_relaxed); wanted(state)) return state;
        }
        if (resting.load(std::memory_order_relaxed)) std::this_thread::yield();
      } while (std::chrono::steady_clock::now() - since < kSpin);
      std::unique_lock lock(mutex_);
      seats_[seat].asleep.store(true);
      seats_[seat].wake.wait(lock, [&] { return !seats_[seat].asleep.load() || wanted(state_.load()); });
      seats_[seat].asleep.store(false);
    }
  }

  alignas(64) std::atomic<State> state_{};
  int width_ = 0;
  void (*task_)(const void*, Claims&) = nullptr;
  const void* context_ = nullptr;
  alignas(64) std::atomic<bool> busy_ = false;
  int helpers_ = 0;
  uint32_t jobs_ = 0;
  std::exception_ptr error_;
  std::mutex mutex_;
  Seat seats_[kMostThreads];
};

// Made as the module loads, since a child that was forked in the middle of a first use would wait for it for ever.
Pool* pool = [] {
  around_forks(nullptr, nullptr, [] { pool = new Pool; });  // A child has none of the threads.
  return new Pool;
}();

}  // namespace

void use_threads(int count) { chosen_threads = std::clamp(count, 0, kMostThreads); }
void set_default_threads(int count) { default_threads = std::clamp(count, 1, kMostThreads); }
void rest_soon() { resting = true; }
int thread_count() { return inside_job ? 1 : chosen_threads ? chosen_threads : default_threads.load(); }

Range Claims::take(Index most, Index least) {
  if (seat >= 0) return pool->take(seat, most, least);
  return {std::exchange(next, std::min(next + most, count)), next};
}

void run_job(Index count, void (*work)(const void*, Claims&), const void* context) {
  const int width = static_cast<int>(std::min<Index>(count, thread_count()));
  if (count <= UINT32_MAX && pool->try_run(count, width, work, context)) return;
  Claims all{0, count};
  work(context, all);
}

}  // namespace graphrt
