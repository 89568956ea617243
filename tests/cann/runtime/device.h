// Devices whose memory is backed by the host's and whose streams run each task at once.
#pragma once

#include <cstdint>
#include <string>

namespace cann {

constexpr int64_t kVectorCores = 40;
// All ones: NaN in every floating type, -1 in the signed integers.
constexpr int kPoison = 0xFF;
// What the runtime returns after a kernel has touched memory that is not its own.
constexpr int kKernelFault = 507035;

// Set in every device address, so that the host crashes on reading one, as it does with a real device.
constexpr uintptr_t kDeviceBit = uintptr_t{1} << 54;

// Where the emulator keeps the bytes of a device address. A host address stays as it is.
inline char* backing(const void* address) {
  return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(address) & ~kDeviceBit);
}

// -1 until the thread sets one.
int current_device();
bool deterministic();
// Throws unless the stream belongs to the calling thread's device.
void check_stream(const void* stream);
// Throws unless the bytes lie within one allocation of the calling thread's device.
void check_device_memory(const std::string& what, const void* start, int64_t bytes);

}  // namespace cann
