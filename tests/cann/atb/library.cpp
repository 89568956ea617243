// The symbols of libatb.so.
#include "atb/atb.h"
#include "runtime/export.h"

EXPORT(AtbMLAPreprocessGetWorkspaceSize)
EXPORT(AtbMLAPreprocess)

namespace atb {

int CreateContext(Context** context) {
  return cann::guarded("atb::CreateContext", [&] {
    cann::throw_injected_fault("atb::CreateContext");
    if (cann::current_device() < 0) throw cann::Error{kRuntimeFailure, "this thread has set no device"};
    *context = new Context;
  });
}

int DestroyContext(Context* context) { return delete context, 0; }
int DestroyOperation(Operation* operation) { return delete operation, 0; }

// torch_npu's ATB library imports the rest for operations that are not emulated.

struct Tensor;
struct Utils {
  static uint64_t GetTensorSize(const Tensor&);
};
uint64_t Utils::GetTensorSize(const Tensor&) { return 0; }

template <class Param>
int CreateOperation(const Param&, Operation**) {
  return cann::report("atb::CreateOperation", {kInvalidParam, "only MlaPreprocess is emulated"});
}

#define NOT_EMULATED(Param) \
  namespace infer {         \
  struct Param;             \
  }                         \
  template int CreateOperation(const infer::Param&, Operation**);

NOT_EMULATED(ElewiseParam)
NOT_EMULATED(GroupTopkParam)
NOT_EMULATED(LinearParam)
NOT_EMULATED(PagedAttentionParam)
NOT_EMULATED(ReshapeAndCacheParam)
NOT_EMULATED(RmsNormParam)
NOT_EMULATED(RopeParam)
NOT_EMULATED(SelfAttentionParam)

}  // namespace atb
