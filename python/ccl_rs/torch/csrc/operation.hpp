// Turns the tensors of one of PyTorch's operations, or of a coalesced batch, into calls on plain memory.
// A tensor whose memory does not hold its values one after another goes through a copy, and so does a list.
#pragma once

#include <ATen/ATen.h>

#include "call.hpp"

namespace ccl_torch {

using Tensors = std::vector<at::Tensor>;

// Our own copies are unseen by autograd and by dispatch modes, as what the library writes is.
class PlainDispatch {
  c10::impl::ForceDispatchKeyGuard guard_{
      c10::default_included_set.remove(c10::DispatchKey::ADInplaceOrView),
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::python_ks};
};

// Elements in a row.
struct Buffer {
  char* data = nullptr;
  size_t count = 0;
  at::ScalarType type = at::ScalarType::Undefined;

  bool is_given() const { return type != at::ScalarType::Undefined; }
  size_t bytes() const { return count * c10::elementSize(type); }
};

// A result that is copied to its tensor once the calls have ended.
struct WriteBack {
  at::Tensor target, source;

  void run() const {
    PlainDispatch plain;
    at::Tensor to = target, from = source;
    // Elements of an expanded tensor share their memory, which gets the first one's value.
    for (int64_t dim = 0; dim < to.dim(); dim++) {
      if (to.stride(dim) == 0 && to.size(dim) > 1) {
        to = to.narrow(dim, 0, 1);
        from = from.narrow(dim, 0, 1);
      }
    }
    to.copy_(from);
  }
};

class Operation {
 public:
  Operation(int rank, int size) : rank(rank), size(size) {}

  Buffer reads(const at::Tensor& tensor) {
    admit(tensor);
    return is_direct(tensor) ? direct(tensor, tensor.numel(), false) : staged(tensor, true, false);
  }

  Buffer writes(const at::Tensor& tensor, bool also_reads = false) {
    admit(tensor);
    results.push_back(tensor);
    return is_direct(tensor) ? direct(tensor, tensor.numel(), true) : staged(tensor, also_reads, true);
  }

  // The same through a copy, which no other call of the operation can change.
  Buffer updates_copy(const at::Tensor& tensor) {
    admit(tensor);
    results.push_back(tensor);
    return staged(tensor, true, true);
  }

  Buffer reads_parts(at::TensorList parts) { return joined(parts, false); }

  Buffer writes_parts(at::TensorList parts) {
    results.insert(results.end(), parts.begin(), parts.end());
    return joined(parts, true);
  }

  // Adds a call of `count`. Each buffer is either not used by this rank, or has been checked for its length.
  // In place, the output would start `in_place` elements after the input.
  Call& add(Collective collective, Buffer input, Buffer output, size_t count, std::optional<int64_t> in_place = 0) {
    if (input.is_given() && output.is_given()) {
      if (input.type != output.type) throw invalid("the input is ", input.type, ", but the output is ", output.type);
      const bool overlaps = input.data < output.data + output.bytes() && output.data < input.data + input.bytes();
      const auto width = int64_t(c10::elementSize(input.type));
      if (overlaps && !(in_place && output.data - input.data == *in_place * width)) input = copy_of(input);
    }
    Call& call = calls.emplace_back();
    call.collective = collective;
    call.input = input.data;
    call.output = output.data;
    call.type = input.is_given() ? input.type : output.is_given() ? output.type : at::kByte;
    call.count = count;
    return call;
  }

  bool has_only_collectives() const {
    return std::none_of(calls.begin(), calls.end(), [](const Call& call) { return is_transfer(call.collective); });
  }

  const int rank, size;
  std::optional<at::Device> device;
  c10::SmallVector<Call, 1> calls;
  Tensors results;
  // What the calls use. A tensor may be given other memory while they run.
  c10::SmallVector<c10::Storage, 2> storages;
  std::vector<WriteBack> write_backs;

 private:
  static bool is_direct(const at::Tensor& tensor) {
    return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() && !tensor._is_zerotensor();
  }

  void admit(const at::Tensor& tensor) {
    if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_quantized() || tensor.is_nested()) {
      throw invalid("the tensor is sparse, nested or quantized; only all_reduce takes sparse COO tensors");
    }
    const at::Device here = tensor.device();
    if (!here.is_cpu() && !here.is_cuda()) {
      throw invalid("the tensor is on ", here, ", but this backend takes CPU and CUDA tensors");
    }
    if (device && *device != here) throw invalid("one call has tensors on both ", *device, " and ", here);
    device = here;
  }

  Buffer direct(const at::Tensor& first, size_t count, bool is_written) {
    const c10::Storage& storage = first.storage();
    // Sharded training frees a tensor's memory and keeps its shape.
    if (count > 0 && (first.storage_offset() + count) * first.itemsize() > storage.nbytes()) {
      throw invalid("the tensor has ", count, " elements, but its storage has only ", storage.nbytes(), " bytes");
    }
    storages.push_back(storage);
    void* data = is_written ? first.mutable_data_ptr() : const_cast<void*>(first.const_data_ptr());
    return {static_cast<char*>(data), count, first.scalar_type()};
  }

  Buffer joined(at::TensorList parts, bool is_written) {
    if (parts.size() != size_t(size)) {
      throw invalid("the list has ", parts.size(), " tensors, but there are ", size, " ranks");
    }
    const at::Tensor& first = parts.front();
    // Those from `chunk` follow each other in one storage.
    bool are_adjacent = true;
    int64_t count = 0;
    for (const at::Tensor& part : parts) {
      admit(part);
      if (part.scalar_type() != first.scalar_type()) {
        throw invalid("the list holds both ", first.scalar_type(), " and ", part.scalar_type());
      }
      are_adjacent = are_adjacent && is_direct(part) && part.numel() > 0 &&
                     part.storage().is_alias_of(first.storage()) &&
                     part.storage_offset() == first.storage_offset() + count;
      count += part.numel();
    }
    return are_adjacent ? direct(first, count, is_written) : staged(parts, !is_written, is_written);
  }

  Buffer staged(at::TensorList parts, bool is_read, bool is_written) {
    PlainDispatch plain;
    int64_t count = 0;
    for (const at::Tensor& part : parts) count += part.numel();
    const at::Tensor whole = at::empty({count}, at::TensorOptions(parts.front().scalar_type()).device(*device));
    int64_t start = 0;
    for (const at::Tensor& part : parts) {
      at::Tensor copy = whole.narrow(0, start, part.numel()).view(part.sizes());
      start += part.numel();
      if (is_read) copy.copy_(part);
      if (is_written) {
        storages.push_back(part.storage());
        write_backs.push_back({part, std::move(copy)});
      }
    }
    return direct(whole, count, true);
  }

  Buffer copy_of(Buffer buffer) {
    PlainDispatch plain;
    const auto options = at::TensorOptions(buffer.type).device(*device);
    return direct(at::from_blob(buffer.data, {int64_t(buffer.count)}, options).clone(), buffer.count, false);
  }
};

}  // namespace ccl_torch
