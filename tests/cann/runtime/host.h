// Running CPU kernels on behalf of the device.
#pragma once

#include <ATen/ATen.h>
#include <ATen/record_function.h>

namespace cann {

// Keeps the caller's autograd, autocast, tracing, dispatch modes and profiler from seeing those kernels.
class PlainDispatch {
  c10::impl::ForceDispatchKeyGuard keys_{
      c10::default_included_set,
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  at::DisableRecordFunctionGuard profiler_;
};

}  // namespace cann
