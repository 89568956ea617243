// Work on a device's current stream, in order with torch_npu's own.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/DeviceGuard.h>

#include <functional>
#include <string>

namespace apex::ascend {

// Makes a device current while it lives, and gives CANN the settings that torch_npu gives it before an op.
class CurrentStream {
 public:
  explicit CurrentStream(c10::Device device);

  // The aclrtStream.
  void* handle() const { return handle_; }

  // Whether work is being recorded into a graph, and not run.
  bool is_capturing() const;

  // Device memory for a launch. Keep it until `enqueue` has returned: any reuse then comes later in the
  // stream.
  c10::DataPtr workspace(uint64_t bytes) const;

  // Runs `launch` after all that torch_npu has queued, as a rule on another thread. A status other than 0
  // raises, with `name` and CANN's message: at once if the queue is off, otherwise in a later op.
  template <class Launch>
  void enqueue(const std::string& name, Launch launch) const {
    push(name, [stream = handle_, launch = std::move(launch)]() mutable -> int {
      prepare_queue_thread(stream);
      return launch();
    });
  }

 private:
  static void push(const std::string& name, const std::function<int()>& task);
  static void prepare_queue_thread(void* stream);
  c10::DeviceGuard guard_;
  void* handle_;
};

// Raises unless `status` is 0, with CANN's message for this thread's last failure.
void check_status(int status, const std::string& function);

}  // namespace apex::ascend
