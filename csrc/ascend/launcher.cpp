#include "launcher.h"

#include "installation.h"
#include "stream.h"

namespace apex::ascend {
namespace {

// An op of torch_npu's that raised leaves its key in CANN's plan cache set, and our plan would be filed under
// it.
void forget_foreign_cache_key() {
  static const auto forget = reinterpret_cast<void (*)()>(find_operator_symbol("UnInitPTACacheThreadLocal"));
  if (forget) forget();
}

}  // namespace

// A launch frees its executor, so one is left only if the launch never came.
Plan::~Plan() {
  if (!executor) return;
  static const auto destroy =
      reinterpret_cast<int (*)(aclOpExecutor*)>(find_operator_symbol("aclDestroyAclOpExecutor"));
  if (destroy) destroy(executor);
}

bool Launcher::is_installed() const {
  std::call_once(searched_, [this] {
    planner_ = find_operator_symbol(planner_name_.c_str());
    launch_ = find_operator_symbol(name_.c_str());
  });
  return planner_ && launch_;
}

bool Launcher::is_usable() const { return is_installed() && is_atlas_a2_or_a3(); }

void* Launcher::planner() const {
  TORCH_CHECK(is_installed(), name_, " is not in this CANN installation. Searched:", searched_libraries());
  return planner_;
}

// Phase one stays on the caller's thread even with TASK_QUEUE_ENABLE=2, since a refusal on the queue's
// thread would stop the queue for good.
void Launcher::run(std::shared_ptr<Plan> plan,
                   c10::function_ref<int(uint64_t*, aclOpExecutor**)> call_planner) const {
  TORCH_CHECK(plan->device, name_, " was given no tensor, so it has no device to run on");
  const CurrentStream stream(*plan->device);
  forget_foreign_cache_key();
  uint64_t bytes = 0;
  aclOpExecutor* executor = nullptr;
  check_status(call_planner(&bytes, &executor), planner_name_);
  plan->executor = executor;

  const c10::DataPtr workspace = stream.workspace(bytes);
  const auto launch = reinterpret_cast<int (*)(void*, uint64_t, aclOpExecutor*, void*)>(launch_);
  stream.enqueue(name_,
                 [plan = std::move(plan), launch, memory = workspace.get(), bytes, on = stream.handle()] {
                   const int status = launch(memory, bytes, std::exchange(plan->executor, nullptr), on);
                   plan->clear();
                   return status;
                 });
}

}  // namespace apex::ascend
