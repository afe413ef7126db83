// The backend's one translation unit, and what Python reaches it by. `_library.py` builds and loads it.

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/library.h>

#include "backend.hpp"

namespace ccl_torch {
namespace {

// Makes a backend of the store and rank of `carrier`, and leaves it there as that of the CPU. An operator cannot
// return a backend, and a binding that could would serve only one version of Python.
void create_backend(const c10::intrusive_ptr<c10d::ProcessGroup>& carrier, std::vector<int64_t> global_ranks,
                    int64_t timeout_ms, std::string name, std::string asked_for, bool is_default,
                    bool is_reconfigurable, bool recovers) {
  const Members members{carrier->getRank(), std::move(global_ranks), Milliseconds(timeout_ms), recovers};
  if (members.rank < 0 || size_t(members.rank) >= members.global_ranks.size()) {
    throw invalid("the rank is ", members.rank, ", but the group has ", members.global_ranks.size(), " ranks");
  }
  const Backend::Role role{std::move(asked_for), is_default, is_reconfigurable};
  const Backend::Pointer backend = c10::make_intrusive<Backend>(carrier->getStore(), members, role);
  backend->setGroupUid(name);
  carrier->setBackend(at::kCPU, c10d::ProcessGroup::BackendType::CUSTOM, backend);
}

void check_device_calls(const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  dynamic_cast<Backend&>(*group->getBackend(at::kCUDA)).check_device_calls();
}

void set_wire(const c10::intrusive_ptr<c10d::ProcessGroup>& group, c10::Device device, std::string wire) {
  dynamic_cast<Backend&>(*group->getBackend(device.type())).set_wire(wire);
}

int64_t timeout_ms(const c10::intrusive_ptr<c10d::ProcessGroup>& carrier) {
  return carrier->getBackend(at::kCPU)->getBackendOptions()->timeout.count();
}

std::string default_group_name() {
  auto& default_group = per_process<DefaultGroup>();
  std::lock_guard lock(default_group.mutex);
  return default_group.name;
}

void all_reduce(const at::Tensor& tensor, std::optional<std::string> group_name) {
  const auto group = c10d::resolve_process_group(group_name ? *group_name : default_group_name());
  Tensors tensors{tensor};
  c10d::AllreduceOptions options;
  options.asyncOp = false;
  if (const auto work = group->getBackend(tensor.device().type())->allreduce(tensors, options)) work->wait();
}

at::Tensor& all_reduce_in_place(at::Tensor& tensor, std::optional<std::string> group_name) {
  all_reduce(tensor, std::move(group_name));
  return tensor;
}

// `_operator.py` defines them, with kernels that work before this library has been loaded.
void implement_operators(torch::Library& library) {
  library.impl("_all_reduce", TORCH_FN(all_reduce));
  library.impl("all_reduce_", TORCH_FN(all_reduce_in_place));
}

TORCH_LIBRARY_FRAGMENT(ccl, library) {
  library.def("_create_backend", create_backend);
  library.def("_set_wire", set_wire);
  library.def("_timeout_ms", timeout_ms);
  library.def("_check_device_calls", check_device_calls);
}

TORCH_LIBRARY_IMPL(ccl, CPU, library) { implement_operators(library); }
TORCH_LIBRARY_IMPL(ccl, CUDA, library) { implement_operators(library); }

// They are for inference, and so are hidden from autograd, as PyTorch's own collectives are.
TORCH_LIBRARY_IMPL(ccl, Autograd, library) {
  library.impl("_all_reduce", torch::CppFunction::makeFallthrough());
  library.impl("all_reduce_", torch::CppFunction::makeFallthrough());
}

// The text of an answer to Python, until the thread's next one.
const char* keep(std::string text) {
  static thread_local std::string kept;
  kept = std::move(text);
  return kept.c_str();
}

}  // namespace
}  // namespace ccl_torch

extern "C" {

C10_EXPORT uint64_t ccl_torch_thread_activity() { return ccl_torch::thread_activity; }

C10_EXPORT const char* ccl_torch_flight_record() { return ccl_torch::keep(ccl_torch::flight_recorder().to_json()); }

// Gives the error of a call on a GPU that the program has not been told of, or null.
C10_EXPORT const char* ccl_torch_prepare_exit() {
  try {
    if (const auto error = ccl_torch::Group::prepare_exit()) std::rethrow_exception(error);
    return nullptr;
  } catch (const std::exception& error) {
    return ccl_torch::keep(error.what());
  }
}

}  // extern "C"
