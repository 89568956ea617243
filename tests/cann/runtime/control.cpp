#include "runtime/control.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "runtime/export.h"

namespace cann {
namespace {

struct Fault {
  int code;
  int64_t spared;  // calls that still succeed first
};

struct State {
  std::mutex mutex;
  std::string events;
  std::map<std::string, Fault> faults;
  std::map<std::string, void*> entry_points;
  std::map<std::string, std::string> libraries;
};
// Never destroyed: torch_npu's threads call in while the process exits.
State& state = *new State;
std::atomic<bool> any_fault;
thread_local std::string recent_error;

bool is_hidden(const std::string& name) {
  const char* hidden = getenv("CANN_HIDE");
  return hidden && ("," + std::string(hidden) + ",").find("," + name + ",") != std::string::npos;
}

}  // namespace

Shared cann_shared;

int report(const std::string& function, const Error& error) {
  recent_error = "EZ9999: " + function + ": " + error.message + " (emulated CANN, status " +
                 std::to_string(error.code) + ")";
  return error.code;
}

int unsupported(const char* name) { return report(name, {207000, "this function is not emulated"}); }

void throw_injected_fault(const std::string& function) {
  if (!any_fault) return;
  std::lock_guard lock(state.mutex);
  auto fault = state.faults.find(function);
  if (fault != state.faults.end() && fault->second.spared-- <= 0)
    throw Error{fault->second.code, "injected fault"};
}

void log_event(const char* kind, const std::string& name, const std::string& fields) {
  if (!cann_shared.tracing) return;
  std::lock_guard lock(state.mutex);
  state.events += std::string("{\"kind\":\"") + kind + "\",\"name\":\"" + name +
                  "\",\"thread\":" + std::to_string(gettid()) + fields + "}\n";
}

void define_entry_point(const std::string& name, void* function) {
  std::lock_guard lock(state.mutex);
  state.entry_points[name] = function;
}

const char* version() {
  static const char* chosen = strdup(getenv("CANN_VERSION") ? getenv("CANN_VERSION") : "9.1.0");
  return chosen;
}

bool version_at_least(int major, int minor) {
  std::pair<int, int> current;
  sscanf(version(), "%d.%d", &current.first, &current.second);
  return current >= std::pair(major, minor);
}

void* resolve(const char* name, void* resolver) {
  Dl_info library;
  dladdr(resolver, &library);
  const std::string symbol = name, file = basename(library.dli_fname);
  const std::string call = symbol.substr(0, symbol.find("GetWorkspaceSize"));
  if (is_hidden(call) || is_hidden(file)) return nullptr;
  if (file.starts_with("libopapi_") && !version_at_least(8, 5)) return nullptr;
  if (call == "aclnnFastLayerNorm" && !version_at_least(9, 0)) return nullptr;
  std::lock_guard lock(state.mutex);
  state.libraries[symbol] = library.dli_fname;
  return state.entry_points.at(symbol);
}

extern "C" {

// As in CANN, the message belongs to the thread, and reading it clears it.
const char* aclGetRecentErrMsg() {
  thread_local std::string handed_out;
  handed_out = std::exchange(recent_error, "");
  return handed_out.empty() ? nullptr : handed_out.c_str();
}

// A code of 0 removes the fault.
void cann_set_fault(const char* function, int code, int spared) {
  std::lock_guard lock(state.mutex);
  state.faults.erase(function);
  if (code) state.faults[function] = {code, spared};
  any_fault = !state.faults.empty();
}

const char* cann_take_events() {
  thread_local std::string handed_out;
  std::lock_guard lock(state.mutex);
  handed_out = std::exchange(state.events, "");
  return handed_out.c_str();
}

const char* cann_library_of(const char* symbol) {
  std::lock_guard lock(state.mutex);
  return state.libraries[symbol].c_str();
}
}

}  // namespace cann
