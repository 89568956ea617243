// Threads, from the OpenMP pool that torch has already loaded.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cstdint>
#include <exception>
#include <functional>

namespace apex {

// Waking the pool takes about as long as one thread needs for this many elements of a light kernel.
constexpr int64_t kElementsPerThread = 16384;

// How many threads `count` items deserve, when each is as much work as `cost` such elements.
inline int thread_count(int64_t count, int64_t cost) {
  if (omp_in_parallel()) return 1;
  return std::clamp<int64_t>(std::min(count, count * cost / kElementsPerThread), 1, omp_get_max_threads());
}

// Calls `body(part, begin, end)` on each of `parts` even shares of [0, count). The shares depend on nothing
// else, so sums over them come out the same on every run.
template <class Body>
void parallel(int parts, int64_t count, const Body& body) {
  // Called through a pointer, so that the body is compiled once.
  const std::function<void(int, int64_t, int64_t)> run = std::cref(body);
  if (parts == 1) return run(0, 0, count);
  std::exception_ptr failure;
  // Always the whole team: libgomp would end and restart threads to fit a smaller one.
#pragma omp parallel
  for (int part = omp_get_thread_num(); part < parts; part += omp_get_num_threads()) {
    try {
      run(part, count * part / parts, count * (part + 1) / parts);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

// Calls `body(begin, end)` on shares of [0, count).
template <class Body>
void parallel_for(int64_t count, int64_t cost, const Body& body) {
  parallel(thread_count(count, cost), count, [&](int, int64_t begin, int64_t end) { body(begin, end); });
}

}  // namespace apex
