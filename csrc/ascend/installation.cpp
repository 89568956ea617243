#include "installation.h"

#include <dlfcn.h>

#include <cstdio>

namespace apex::ascend {
namespace {

std::vector<std::string>& operator_libraries = *new std::vector<std::string>;

}  // namespace

void set_operator_libraries(std::vector<std::string> libraries) { operator_libraries = std::move(libraries); }

void* find_symbol(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_LAZY);
  return handle ? dlsym(handle, name) : nullptr;
}

// A library is opened only when those before it lack the symbol.
void* find_operator_symbol(const char* name) {
  for (const std::string& library : operator_libraries)
    if (void* symbol = find_symbol(library.c_str(), name)) return symbol;
  return nullptr;
}

std::string searched_libraries() {
  std::string lines;
  for (const std::string& library : operator_libraries) {
    const char* error = dlopen(library.c_str(), RTLD_LAZY) ? nullptr : dlerror();
    lines += "\n  " + (error ? error : library);
  }
  return lines;
}

bool is_atlas_a2_or_a3() {
  static const bool answer = [] {
    const char* given = require_runtime_symbol<const char*()>("aclrtGetSocName")();
    const std::string_view name = given ? given : "";
    // A bare "Ascend910B" is the generation before A2.
    return (name.starts_with("Ascend910B") && name != "Ascend910B") || name.starts_with("Ascend910_93");
  }();
  return answer;
}

bool cann_is_at_least(int major, int minor) {
  static const std::pair<int, int> installed = [] {
    constexpr int kCannPackage = 0;
    char version[512] = {};  // an aclCANNPackageVersion, which begins with text such as "8.3.RC1"
    std::pair<int, int> numbers;
    const auto get =
        reinterpret_cast<int (*)(int, void*)>(find_symbol("libascendcl.so", "aclsysGetCANNVersion"));
    if (get && get(kCannPackage, version) == 0)
      std::sscanf(version, "%d.%d", &numbers.first, &numbers.second);
    return numbers;
  }();
  return installed >= std::pair(major, minor);
}

}  // namespace apex::ascend
