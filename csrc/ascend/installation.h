// What the installed CANN offers. Its functions are found at run time, so that one build serves every
// release.
#pragma once

#include <c10/util/Exception.h>

#include <string>
#include <vector>

namespace apex::ascend {

// Sets the libraries that hold operators, in the order to search them. Called once, on import.
void set_operator_libraries(std::vector<std::string> libraries);

// Both return null if there is no such symbol.
void* find_symbol(const char* library, const char* name);
void* find_operator_symbol(const char* name);

// Names the libraries that were searched, with the reason for each that did not load.
std::string searched_libraries();

// Whether the chip is an Atlas A2 or A3, to whose kernels the adapters' limits refer.
bool is_atlas_a2_or_a3();

// False also for a release too old to tell its version.
bool cann_is_at_least(int major, int minor);

template <class Function>
Function* require_operator_symbol(const char* name) {
  void* symbol = find_operator_symbol(name);
  TORCH_CHECK(symbol, name, " is not in this CANN installation. Searched:", searched_libraries());
  return reinterpret_cast<Function*>(symbol);
}

template <class Function>
Function* require_runtime_symbol(const char* name) {
  void* symbol = find_symbol("libascendcl.so", name);
  TORCH_CHECK(symbol, name, " is not in this CANN installation's libascendcl.so");
  return reinterpret_cast<Function*>(symbol);
}

}  // namespace apex::ascend
