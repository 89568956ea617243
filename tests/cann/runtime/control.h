// What tests observe and steer: the event log, injected faults, and the entry points that libraries export.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

namespace cann {

// Leaves a function of the emulator with a status code; see guarded().
struct Error {
  int code;
  std::string message;
};

// Sets the calling thread's aclGetRecentErrMsg, and returns the code.
int report(const std::string& function, const Error& error);
// Throws if a test has asked for this function to fail.
void throw_injected_fault(const std::string& function);

template <class Body>
int guarded(const std::string& function, Body&& body) {
  try {
    body();
    return 0;
  } catch (const Error& error) {
    return report(function, error);
  }
}

// Python reads and writes this through ctypes: keep it in step with _Shared in __init__.py.
struct Shared {
  std::atomic<int64_t> tracing;
  std::atomic<int64_t> skip_kernels;
  std::atomic<int64_t> workspace_bytes;
  std::atomic<int64_t> launch_delay_us;
  std::atomic<int64_t> capturing;
  std::atomic<int64_t> descriptors;
  std::atomic<int64_t> executors;
  std::atomic<int64_t> atb_operations;
  std::atomic<int64_t> atb_contexts;
};
extern "C" Shared cann_shared;

// Appends an event while a test is tracing. `fields` continues a JSON object, as in `,"bytes":4`.
void log_event(const char* kind, const std::string& name, const std::string& fields = "");

void define_entry_point(const std::string& name, void* function);

// The release that the emulator claims to be, from CANN_VERSION.
const char* version();
bool version_at_least(int major, int minor);

}  // namespace cann
