#include "atb.h"

#include <c10/util/ScopeExit.h>
#include <torch_npu/csrc/core/npu/NPUWorkspaceAllocator.h>

#include <map>
#include <mutex>

#include "installation.h"
#include "stream.h"

namespace apex::ascend::atb {

void* find(const char* name) { return find_symbol("libatb.so", name); }

namespace {

template <class Function>
Function* require(const char* name) {
  void* symbol = find(name);
  TORCH_CHECK(symbol, name, " is not in libatb.so");
  return reinterpret_cast<Function*>(symbol);
}

// Calls atb::Context::SetExecuteStream, which follows the destructor's two entries in the vtable.
int set_stream(Context* context, void* stream) {
  using Method = int (*)(Context*, void*);
  return (*reinterpret_cast<Method**>(context))[2](context, stream);
}

// A context owns memory on its device. Neither it nor an operation may serve two threads at once.
struct Session {
  std::mutex mutex;
  Context* context = nullptr;
  std::map<std::pair<const EntryPoint*, int>, Operation*> operations;
};

// Also a setup that fails leaves an operation to destroy.
struct OwnOperation {
  ~OwnOperation() { reset(); }
  void reset() {
    if (operation) destroy(std::exchange(operation, nullptr));
  }
  int (*const destroy)(Operation*) = require<int(Operation*)>("_ZN3atb16DestroyOperationEPNS_9OperationE");
  Operation* operation = nullptr;
};

// The device must be current. Sessions are never freed: at exit the runtime may be gone first.
Session& session_of(c10::Device device) {
  static std::mutex mutex;
  static auto& sessions = *new std::map<c10::DeviceIndex, Session>;
  const std::lock_guard lock(mutex);
  Session& session = sessions[device.index()];
  if (!session.context) {
    static const auto create = require<int(Context**)>("_ZN3atb13CreateContextEPPNS_7ContextE");
    check_status(create(&session.context), "atb::CreateContext");
  }
  return session;
}

}  // namespace

void EntryPoint::run(std::shared_ptr<Descriptors> tensors, int variant, Setup setup) const {
  const CurrentStream stream(*tensors->device);
  Session& session = session_of(*tensors->device);
  const auto launch = reinterpret_cast<int (*)(const void*, uint64_t, Operation*, Context*)>(launch_);
  void* const on = stream.handle();

  if (!stream.is_capturing()) {
    // A setup binds its addresses to the operation, so with a shared one both phases run together in the
    // queue.
    return stream.enqueue(name_, [this, &session, launch, on, tensors, variant, setup = std::move(setup)] {
      const std::lock_guard lock(session.mutex);
      const auto release = c10::make_scope_exit([&] { tensors->clear(); });
      Operation*& operation = session.operations[{this, variant}];
      uint64_t bytes = 0;
      if (const int status = set_stream(session.context, on)) return status;
      if (const int status = setup(&bytes, &operation, session.context)) return status;
      const Tensor workspace = bytes ? at_npu::native::allocate_workspace(bytes, on) : Tensor();
      return launch(bytes ? workspace.storage().data() : nullptr, bytes, operation, session.context);
    });
  }

  // The queue's workspace is freed whenever it has to grow. A graph needs one from its own pool, which only
  // this thread can allocate, and so an operation of its own.
  const auto own = std::make_shared<OwnOperation>();
  uint64_t bytes = 0;
  {
    const std::lock_guard lock(session.mutex);
    check_status(set_stream(session.context, on), "atb::Context::SetExecuteStream");
    check_status(setup(&bytes, &own->operation, session.context), name_ + "GetWorkspaceSize");
  }
  const c10::DataPtr workspace = stream.workspace(bytes);
  stream.enqueue(name_, [&session, launch, on, tensors, own, memory = workspace.get(), bytes] {
    const std::lock_guard lock(session.mutex);
    const auto release = c10::make_scope_exit([&] { own->reset(), tensors->clear(); });
    if (const int status = set_stream(session.context, on)) return status;
    return launch(memory, bytes, own->operation, session.context);
  });
}

}  // namespace apex::ascend::atb
