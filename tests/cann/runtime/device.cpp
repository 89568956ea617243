// The ACL runtime, as far as torch_npu uses it. Enums are passed as ints and handles as pointers.
#include "runtime/device.h"

#include <dlfcn.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>

#include "runtime/control.h"

namespace cann {
namespace {

constexpr int kDevices = 2;
constexpr size_t kMemory = size_t{32} << 30;
constexpr int kInvalidParameter = 107000, kInvalidDevice = 107001, kNoContext = 107002,
              kForeignStream = 107003, kStreamCaptured = 107027, kOutOfMemory = 207001;

struct Allocation {
  size_t bytes;
  int device;
};
struct Stream {
  int device;
};
struct Context {
  int device;
  std::atomic<size_t> used;
};
using Clock = std::chrono::steady_clock;
using Event = Clock::time_point;

std::mutex& memory_mutex = *new std::mutex;
auto& allocations = *new std::map<const char*, Allocation>;
Context contexts[kDevices] = {{0, 0}, {1, 0}};
std::atomic<int64_t> system_options[8];
thread_local int device = -1;

void check_context() {
  if (device < 0) throw Error{kNoContext, "this thread has set no device"};
}

int synchronize(const char* function) {
  log_event("sync", function);
  return guarded(function, [&] {
    throw_injected_fault(function);
    if (cann_shared.capturing) throw Error{kStreamCaptured, "the host cannot wait while a graph is captured"};
  });
}

int copy(const char* function, void* to, size_t room, const void* from, size_t bytes, int kind) {
  return guarded(function, [&] {
    throw_injected_fault(function);
    if (bytes > room) throw Error{kInvalidParameter, "the destination is too small"};
    log_event("copy", function,
              ",\"direction\":" + std::to_string(kind) + ",\"bytes\":" + std::to_string(bytes));
    memmove(backing(to), backing(from), bytes);
  });
}

}  // namespace

int current_device() { return device; }
bool deterministic() { return system_options[0]; }

void check_stream(const void* stream) {
  check_context();
  if (stream && static_cast<const Stream*>(stream)->device != device)
    throw Error{kForeignStream,
                "the stream does not belong to the current device, " + std::to_string(device)};
}

void check_device_memory(const std::string& what, const void* start, int64_t bytes) {
  const char* first = backing(start);
  std::lock_guard lock(memory_mutex);
  auto found = allocations.upper_bound(first);
  if (found == allocations.begin() || (--found, first + bytes > found->first + found->second.bytes))
    throw Error{kKernelFault, what + " is not in device memory"};
  if (found->second.device != device)
    throw Error{kKernelFault, what + " is on device " + std::to_string(found->second.device) +
                                  ", but the launch is on device " + std::to_string(device)};
}

#define SUCCEEDS(name) \
  int name() { return 0; }

extern "C" {

SUCCEEDS(aclFinalize)
SUCCEEDS(aclAppLog)
SUCCEEDS(aclSetCompileopt)
SUCCEEDS(aclrtResetDevice)
SUCCEEDS(aclrtSetDeviceSatMode)
SUCCEEDS(aclrtSetOpExecuteTimeOut)
SUCCEEDS(aclrtSetStreamOverflowSwitch)
SUCCEEDS(aclrtStreamWaitEvent)
SUCCEEDS(aclrtResetEvent)
SUCCEEDS(aclrtDestroyStream)
SUCCEEDS(aclrtDestroyStreamForce)
SUCCEEDS(aclrtDeviceEnablePeerAccess)
SUCCEEDS(HcclSetConfig)
SUCCEEDS(MsprofRegisterCallback)

// torch_npu has registered its kernels by now and has run none, so this is when they can be rerouted.
int aclInit() {
  if (dlopen("libcann_fallback.so", RTLD_NOW)) return 0;
  return report("aclInit", {500000, dlerror()});
}

const char* aclrtGetSocName() { return getenv("CANN_SOC") ? getenv("CANN_SOC") : "Ascend910B3"; }

int aclsysGetCANNVersion(int, char* version_record) {
  strcpy(version_record, version());
  return 0;
}

int aclsysGetVersionStr(char*, char* text) { return aclsysGetCANNVersion(0, text); }

int aclrtGetDeviceCount(uint32_t* count) { return *count = kDevices, 0; }

int aclrtSetDevice(int32_t index) {
  if (index < 0 || index >= kDevices) return report("aclrtSetDevice", {kInvalidDevice, "no such device"});
  return device = index, 0;
}

int aclrtGetDevice(int32_t* index) { return device < 0 ? kNoContext : (*index = device, 0); }
int aclrtGetCurrentContext(Context** context) {
  return device < 0 ? kNoContext : (*context = &contexts[device], 0);
}
int aclrtSetCurrentContext(Context* context) { return aclrtSetDevice(context->device); }
int aclrtDeviceCanAccessPeer(int32_t* can, int32_t, int32_t) { return *can = 1, 0; }

int aclGetDeviceCapability(uint32_t, int what, int64_t* value) {
  const int64_t cube_cores_vector_cores_l2_bytes[] = {kVectorCores / 2, kVectorCores, 192 << 20};
  return *value = cube_cores_vector_cores_l2_bytes[what % 3], 0;
}

int aclrtSetSysParamOpt(int option, int64_t value) { return system_options[option] = value, 0; }
int aclrtCtxSetSysParamOpt(int option, int64_t value) { return aclrtSetSysParamOpt(option, value); }
int aclrtGetSysParamOpt(int option, int64_t* value) { return *value = system_options[option], 0; }
size_t aclGetCompileoptSize(int) { return sizeof "disable"; }
int aclGetCompileopt(int, char* value, size_t room) { return snprintf(value, room, "disable"), 0; }
int aclmdlRICaptureGetInfo(Stream*, int* status, void**) { return *status = cann_shared.capturing, 0; }

int aclrtGetMemInfo(int, size_t* free, size_t* total) {
  return guarded("aclrtGetMemInfo", [&] {
    check_context();
    *total = kMemory;
    *free = kMemory - contexts[device].used;
  });
}

int aclrtMalloc(void** start, size_t bytes, int) {
  return guarded("aclrtMalloc", [&] {
    check_context();
    throw_injected_fault("aclrtMalloc");
    if (bytes > kMemory - contexts[device].used || posix_memalign(start, 512, bytes))
      throw Error{kOutOfMemory, "out of device memory"};
    memset(*start, kPoison, bytes);
    contexts[device].used += bytes;
    std::lock_guard lock(memory_mutex);
    allocations[backing(*start)] = {bytes, device};
    *start = backing(*start) + kDeviceBit;
  });
}

int aclrtMallocAlign32(void** start, size_t bytes, int policy) { return aclrtMalloc(start, bytes, policy); }

int aclrtFree(void* start) {
  std::lock_guard lock(memory_mutex);
  auto freed = allocations.extract(backing(start));
  if (!freed) return report("aclrtFree", {kInvalidParameter, "not an allocation"});
  contexts[freed.mapped().device].used -= freed.mapped().bytes;
  return free(backing(start)), 0;
}

int aclrtMallocHost(void** start, size_t bytes) {
  return posix_memalign(start, 64, bytes) ? kOutOfMemory : 0;
}
int aclrtFreeHost(void* start) { return free(start), 0; }
int aclrtMemset(void* start, size_t, int32_t value, size_t bytes) {
  return memset(backing(start), value, bytes), 0;
}

int aclrtMemsetAsync(void* start, size_t room, int32_t value, size_t bytes, Stream*) {
  return aclrtMemset(start, room, value, bytes);
}

int aclrtMemcpy(void* to, size_t room, const void* from, size_t bytes, int kind) {
  log_event("sync", "aclrtMemcpy");
  return copy("aclrtMemcpy", to, room, from, bytes, kind);
}

int aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t bytes, int kind, Stream*) {
  return copy("aclrtMemcpyAsync", to, room, from, bytes, kind);
}

int aclrtCreateStream(Stream** stream) {
  return guarded("aclrtCreateStream", [&] {
    check_context();
    *stream = new Stream{device};
  });
}

int aclrtCreateStreamWithConfig(Stream** stream, uint32_t, uint32_t) { return aclrtCreateStream(stream); }
int aclrtStreamQuery(Stream*, int* status) { return *status = 0, 0; }
int aclrtSynchronizeStream(Stream*) { return synchronize("aclrtSynchronizeStream"); }
int aclrtSynchronizeStreamWithTimeout(Stream*, int32_t) { return synchronize("aclrtSynchronizeStream"); }
int aclrtSynchronizeDevice() { return synchronize("aclrtSynchronizeDevice"); }
int aclrtSynchronizeDeviceWithTimeout(int32_t) { return synchronize("aclrtSynchronizeDevice"); }
int aclrtSynchronizeEvent(Event*) { return synchronize("aclrtSynchronizeEvent"); }

int aclrtCreateEventWithFlag(Event** event, uint32_t) { return *event = new Event, 0; }
int aclrtCreateEventExWithFlag(Event** event, uint32_t) { return *event = new Event, 0; }
int aclrtDestroyEvent(Event* event) { return delete event, 0; }
int aclrtRecordEvent(Event* event, Stream*) { return *event = Clock::now(), 0; }
int aclrtQueryEventStatus(Event*, int* status) { return *status = 1, 0; }

int aclrtEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  return *milliseconds = std::chrono::duration<float, std::milli>(*end - *start).count(), 0;
}
}

}  // namespace cann
