// Scratch space, and hints to the memory system.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <memory>

namespace apex {

constexpr int64_t kCacheLine = 64;

constexpr int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

// Uninitialised and aligned, with room to load or store the last pair of vectors in full.
template <class T>
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(int64_t count)
      : bytes_(new char[round_up(count * sizeof(T), 2 * kCacheLine) + kCacheLine]) {}
  T* get() const {
    return reinterpret_cast<T*>(round_up(reinterpret_cast<intptr_t>(bytes_.get()), kCacheLine));
  }
  T& operator[](int64_t index) const { return get()[index]; }

 private:
  std::unique_ptr<char[]> bytes_;
};

// A large output is often fresh from mmap, and faulting it in 4 KB at a time costs more than the kernel.
inline void advise_huge_pages(char* data, int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const int64_t begin = round_up(reinterpret_cast<intptr_t>(data), kHugePage);
  const int64_t end = reinterpret_cast<intptr_t>(data + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

// The address need not be valid.
inline void prefetch(const void* base, int64_t byte_offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<intptr_t>(base) + byte_offset));
  asm volatile("");  // GCC deletes calls to a function that does nothing but prefetch
}

}  // namespace apex
