// A pool whose threads stay awake between calls: a decode step makes hundreds that each take microseconds.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <vector>
#if defined(__linux__)
#include <sched.h>
#endif

#include "vectors.h"

namespace mimo {

class Pool {
 public:
  static Pool& get() {
    static Pool* pool = new Pool;  // Never destroyed, so that exit waits for no thread.
    return *pool;
  }

  Index size() const { return size_; }

  // Calls task(0) ... task(count - 1). Callers take turns.
  template <class Task>
  void run(Index count, const Task& task) {
    if (count < 2) {
      if (count == 1) task(0);
      return;
    }
    std::lock_guard<std::mutex> turn(caller_);
    task_ = &task;
    call_ = [](const void* task, Index i) { (*static_cast<const Task*>(task))(i); };
    count_ = count;
    done_ = 0;
    unclaimed_ = count;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(bed_);
      alarm_.notify_all();
    }
    work();
    while (done_ < count) std::this_thread::yield();
    if (out_of_memory_.exchange(false)) throw std::bad_alloc();
  }

 private:
  static constexpr Index kMostThreads = 32;
  static constexpr std::chrono::microseconds kStayAwake{200};

  // The cores that this process may use, within its container's quota; or MIMO_JAX_THREADS.
  static Index wanted_threads() {
    if (const char* text = std::getenv("MIMO_JAX_THREADS"); text && std::atoi(text) > 0)
      return std::atoi(text);
    Index cores = std::thread::hardware_concurrency();
#if defined(__linux__)
    if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
    if (std::FILE* file = std::fopen("/sys/fs/cgroup/cpu.max", "r")) {
      long quota, period;
      if (std::fscanf(file, "%ld %ld", &quota, &period) == 2)
        cores = std::min(cores, ceil_div(quota, period));
      std::fclose(file);
    }
#endif
    return cores;
  }

  Pool() : size_(std::clamp<Index>(wanted_threads(), 1, kMostThreads)) {
    for (Index i = 1; i < size_; ++i) std::thread([this] { serve(); }).detach();
  }

  // The job is read only after one of its tasks is claimed, and its caller waits for that task.
  void work() {
    for (Index left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      try {
        call_(task_, count_ - left);
      } catch (const std::bad_alloc&) {
        out_of_memory_ = true;
      }
      ++done_;
      left = unclaimed_;
    }
  }

  [[noreturn]] void serve() {
    for (;;) {
      work();
      auto bedtime = std::chrono::steady_clock::now() + kStayAwake;
      while (unclaimed_ == 0 && std::chrono::steady_clock::now() < bedtime) std::this_thread::yield();
      if (unclaimed_ > 0) continue;
      std::unique_lock<std::mutex> lock(bed_);
      ++sleepers_;
      if (unclaimed_ == 0) alarm_.wait(lock);
      --sleepers_;
    }
  }

  Index size_, count_ = 0;
  const void* task_ = nullptr;
  void (*call_)(const void*, Index) = nullptr;
  alignas(64) std::atomic<Index> unclaimed_{0};
  alignas(64) std::atomic<Index> done_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> out_of_memory_{false};
  std::mutex caller_, bed_;
  std::condition_variable alarm_;
};

// Calls visit(row) for every row, in tasks large enough to be worth handing over.
template <class Visit>
void for_each_row(Index rows, Index width, const Visit& visit) {
  Index tasks = ceil_div(rows * std::max<Index>(width, 1), 1 << 14), threads = Pool::get().size();
  tasks = std::min(rows, tasks > threads ? ceil_div(tasks, threads) * threads : tasks);  // Equal shares.
  Pool::get().run(tasks, [&](Index task) {
    for (Index row = task * rows / tasks, stop = (task + 1) * rows / tasks; row < stop; ++row) visit(row);
  });
}

// Memory aligned for vectors, which only grows. What it held is lost when it does.
class Scratch {
 public:
  template <class T>
  T* get(Index count) {
    size_t lines = ceil_div(count * sizeof(T), sizeof(Line));
    if (lines_.size() < lines) lines_ = std::vector<Line>(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};

}  // namespace mimo
