// EXPORT(name) gives a library a symbol that is looked up at each dlsym, so that a test can hide it.
#pragma once

namespace cann {
// `resolver` is an address inside the library that was asked.
void* resolve(const char* name, void* resolver);
}  // namespace cann

#define EXPORT(name)                                                                                       \
  extern "C" {                                                                                             \
  static void* resolve_##name() { return cann::resolve(#name, reinterpret_cast<void*>(&resolve_##name)); } \
  [[gnu::ifunc("resolve_" #name)]] void name();                                                            \
  }
