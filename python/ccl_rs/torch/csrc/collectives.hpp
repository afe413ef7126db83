// The calls that each of PyTorch's collectives comes to. The C API takes addresses, so lengths are checked here.
#pragma once

#include <numeric>

#include "operation.hpp"

namespace ccl_torch::collectives {

using Counts = std::vector<size_t>;

template <typename T>
const T& only(const std::vector<T>& items) {
  if (items.size() != 1) throw invalid("a call takes one tensor or list from each rank, not ", items.size());
  return items.front();
}

inline void check_length(const char* name, size_t length, size_t needed) {
  if (length != needed) throw invalid(name, " has ", length, " elements, but ", needed, " are needed");
}

inline void check_pairs(const Tensors& outputs, const Tensors& inputs) {
  if (outputs.size() != inputs.size()) {
    throw invalid("there are ", outputs.size(), " outputs for ", inputs.size(), " inputs");
  }
}

inline int rank_in(const Operation& operation, const char* name, int64_t rank) {
  if (rank < 0 || rank >= operation.size) {
    throw invalid(name, " is ", rank, ", but the ranks are 0 to ", operation.size - 1);
  }
  return int(rank);
}

inline Counts counts_of(const Tensors& parts) {
  Counts counts;
  for (const at::Tensor& part : parts) counts.push_back(part.numel());
  return counts;
}

inline bool are_equal(const Counts& counts) {
  return std::adjacent_find(counts.begin(), counts.end(), std::not_equal_to<>()) == counts.end();
}

inline const Tensors& each_like(const at::Tensor& part, const Tensors& parts) {
  for (const at::Tensor& other : parts) check_length("a tensor of the list", other.numel(), part.numel());
  return parts;
}

// What a rank with several tensors gives to a reduction.
inline at::Tensor combined(const Tensors& tensors, c10d::ReduceOp::RedOpType op) {
  PlainDispatch plain;
  at::Tensor total = tensors.front().clone();
  for (const at::Tensor& next : at::TensorList(tensors).slice(1)) {
    if (next.sizes() != total.sizes() || next.scalar_type() != total.scalar_type()) {
      throw invalid("the tensors of the list differ in their shapes or types");
    }
    switch (op) {
      case c10d::ReduceOp::SUM: total.add_(next); break;
      case c10d::ReduceOp::PRODUCT: total.mul_(next); break;
      case c10d::ReduceOp::MIN: total = at::minimum(total, next); break;
      case c10d::ReduceOp::MAX: total = at::maximum(total, next); break;
      case c10d::ReduceOp::BAND: total.bitwise_and_(next); break;
      case c10d::ReduceOp::BOR: total.bitwise_or_(next); break;
      case c10d::ReduceOp::BXOR: total.bitwise_xor_(next); break;
      default: throw invalid("AVG and PREMUL_SUM take one tensor from each rank");
    }
  }
  return total;
}

// As with Gloo, a rank may have several tensors here and in `broadcast` and `allgather`. Each counts like a rank.
inline void allreduce(Operation& operation, const Tensors& tensors, const c10d::ReduceOp& op) {
  if (tensors.size() <= 1) {
    const Buffer buffer = operation.writes(only(tensors), true);
    return operation.add(Collective::allreduce, buffer, buffer, buffer.count).set_operator(op);
  }
  const Buffer source = operation.reads(combined(tensors, op.op_));
  for (const at::Tensor& tensor : tensors) {
    operation.add(Collective::allreduce, source, operation.writes(tensor), source.count).set_operator(op);
  }
}

inline bool do_any_overlap(const Tensors& tensors) {
  std::vector<std::pair<const char*, size_t>> extents;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.layout() != at::kStrided || tensor.numel() == 0 || !tensor.is_contiguous()) continue;
    const auto* storage = static_cast<const char*>(tensor.storage().data());
    extents.emplace_back(storage + tensor.storage_offset() * tensor.itemsize(), tensor.nbytes());
  }
  std::sort(extents.begin(), extents.end());
  const auto overlap = [](const auto& first, const auto& next) { return first.first + first.second > next.first; };
  return std::adjacent_find(extents.begin(), extents.end(), overlap) != extents.end();
}

// An element that several of the tensors share, as tied weights do, is reduced only once.
inline void allreduce_each(Operation& operation, const Tensors& tensors, const c10d::ReduceOp& op) {
  const bool copies = do_any_overlap(tensors);
  for (const at::Tensor& tensor : tensors) {
    const Buffer buffer = copies ? operation.updates_copy(tensor) : operation.writes(tensor, true);
    operation.add(Collective::allreduce, buffer, buffer, buffer.count).set_operator(op);
  }
}

inline void reduce_to(Operation& operation, Buffer input, Buffer output, const c10d::ReduceOp& op, int root) {
  Call& call = operation.add(Collective::reduce, input, output, input.count);
  call.root = root;
  call.set_operator(op);
}

inline void reduce(Operation& operation, const at::Tensor& tensor, const c10d::ReduceOp& op, int64_t root) {
  const Buffer buffer = operation.writes(tensor, true);
  reduce_to(operation, buffer, buffer, op, rank_in(operation, "root", root));
}

inline void broadcast(Operation& operation, const Tensors& tensors, int64_t root, int64_t root_tensor) {
  const bool is_root = rank_in(operation, "root", root) == operation.rank;
  if (root_tensor < 0 || size_t(root_tensor) >= tensors.size()) {
    throw invalid("the root's tensor is number ", root_tensor, " of a list of ", tensors.size());
  }
  const Buffer source = is_root ? operation.reads(tensors[root_tensor]) : Buffer();
  for (const at::Tensor& tensor : each_like(tensors.front(), tensors)) {
    const bool is_source = is_root && &tensor == &tensors[root_tensor];
    if (is_source) operation.results.push_back(tensor);
    const Buffer target = is_source ? source : operation.writes(tensor);
    operation.add(Collective::broadcast, is_root ? source : target, target, target.count).root = int(root);
  }
}

inline void allgather_even(Operation& operation, Buffer input, Buffer output) {
  check_length("the output", output.count, input.count * operation.size);
  operation.add(Collective::allgather, input, output, input.count, -int64_t(operation.rank * input.count));
}

inline void allgather(Operation& operation, const at::Tensor& output, const at::Tensor& input) {
  const Buffer source = operation.reads(input);
  allgather_even(operation, source, operation.writes(output));
}

inline void allgather(Operation& operation, const Tensors& outputs, const at::Tensor& input) {
  const Buffer source = operation.reads(input), target = operation.writes_parts(outputs);
  Counts counts = counts_of(outputs);
  check_length("the input", source.count, counts[operation.rank]);
  if (are_equal(counts)) return allgather_even(operation, source, target);
  const auto before = std::accumulate(counts.begin(), counts.begin() + operation.rank, int64_t(0));
  operation.add(Collective::allgatherv, source, target, 0, -before).output_counts = std::move(counts);
}

// Each list of outputs gets all inputs of rank 0, then those of rank 1, and so on.
inline void allgather(Operation& operation, const std::vector<Tensors>& lists, const Tensors& inputs) {
  if (inputs.size() <= 1) return allgather(operation, only(lists), only(inputs));
  const size_t length = inputs.size() * operation.size;
  const auto is_whole = [length](const Tensors& outputs) { return outputs.size() == length; };
  if (lists.size() != inputs.size() || !std::all_of(lists.begin(), lists.end(), is_whole)) {
    throw invalid(inputs.size(), " inputs need as many lists of ", length, " outputs");
  }
  for (const Tensors& outputs : lists) {
    for (size_t at = 0; at < inputs.size(); at++) {
      Tensors parts;
      for (int rank = 0; rank < operation.size; rank++) parts.push_back(outputs[rank * inputs.size() + at]);
      allgather(operation, parts, inputs[at]);
    }
  }
}

inline void reduce_scatter_even(Operation& operation, Buffer input, Buffer output, const c10d::ReduceOp& op) {
  check_length("the input", input.count, output.count * operation.size);
  operation.add(Collective::reduce_scatter, input, output, output.count, operation.rank * output.count)
      .set_operator(op);
}

inline void reduce_scatter(Operation& operation, const at::Tensor& output, const at::Tensor& input,
                           const c10d::ReduceOp& op) {
  const Buffer source = operation.reads(input);
  reduce_scatter_even(operation, source, operation.writes(output), op);
}

inline void reduce_scatter(Operation& operation, const at::Tensor& output, const Tensors& inputs,
                           const c10d::ReduceOp& op) {
  const Buffer target = operation.writes(output);
  if (are_equal(counts_of(inputs)) || inputs.size() != size_t(operation.size)) {
    return reduce_scatter_even(operation, operation.reads_parts(inputs), target, op);
  }
  check_length("the output", target.count, inputs[operation.rank].numel());
  for (int root = 0; root < operation.size; root++) {
    const Buffer source = operation.reads(inputs[root]);
    // Another rank's part must not change when this rank's result is written.
    const auto in_place = root == operation.rank ? std::optional<int64_t>(0) : std::nullopt;
    Call& call = operation.add(Collective::reduce, source, target, source.count, in_place);
    call.root = root;
    call.set_operator(op);
  }
}

inline void alltoall_uneven(Operation& operation, Buffer input, Counts input_counts, Buffer output,
                            Counts output_counts) {
  Call& call = operation.add(Collective::alltoallv, input, output, 0, std::nullopt);
  call.input_counts = std::move(input_counts);
  call.output_counts = std::move(output_counts);
}

inline void alltoall(Operation& operation, const Tensors& outputs, const Tensors& inputs) {
  const Buffer source = operation.reads_parts(inputs), target = operation.writes_parts(outputs);
  alltoall_uneven(operation, source, counts_of(inputs), target, counts_of(outputs));
}

// The elements for each rank, where `rows` splits the first dimension. Without any, the parts are equal.
inline Counts counts_of_rows(const at::Tensor& tensor, const std::vector<int64_t>& rows, int size) {
  const int64_t length = tensor.dim() > 0 ? tensor.size(0) : 1;
  if (rows.empty()) {
    if (length % size != 0)
      throw invalid("the tensor has ", length, " rows, which ", size, " ranks cannot share evenly");
    return Counts(size, tensor.numel() / size);
  }
  const auto is_outside = [length](int64_t count) { return count < 0 || count > length; };
  if (rows.size() != size_t(size) || std::any_of(rows.begin(), rows.end(), is_outside) ||
      std::accumulate(rows.begin(), rows.end(), int64_t(0)) != length) {
    throw invalid("the split sizes ", c10::IntArrayRef(rows), " do not share ", length, " rows among ", size, " ranks");
  }
  Counts counts;
  for (int64_t count : rows) counts.push_back(length == 0 ? 0 : count * (tensor.numel() / length));
  return counts;
}

inline void alltoall(Operation& operation, const at::Tensor& output, const at::Tensor& input,
                     const std::vector<int64_t>& output_rows, const std::vector<int64_t>& input_rows) {
  const Buffer source = operation.reads(input), target = operation.writes(output);
  Counts sent = counts_of_rows(input, input_rows, operation.size);
  Counts received = counts_of_rows(output, output_rows, operation.size);
  if (!output_rows.empty() || !input_rows.empty()) {
    return alltoall_uneven(operation, source, std::move(sent), target, std::move(received));
  }
  check_length("the output", target.count, source.count);
  operation.add(Collective::alltoall, source, target, sent.front());
}

// `output` is given on the root alone.
inline void gather(Operation& operation, Buffer output, const at::Tensor& input, int root) {
  const Buffer source = operation.reads(input);
  if (output.is_given()) check_length("the output", output.count, source.count * operation.size);
  operation.add(Collective::gather, source, output, source.count, -int64_t(root * source.count)).root = root;
}

inline void gather(Operation& operation, const std::vector<Tensors>& outputs, const at::Tensor& input, int64_t root) {
  const bool is_root = rank_in(operation, "root", root) == operation.rank;
  gather(operation, is_root ? operation.writes_parts(each_like(input, only(outputs))) : Buffer(), input, int(root));
}

inline void gather(Operation& operation, const at::Tensor& output, const at::Tensor& input, int64_t root) {
  const bool is_root = rank_in(operation, "root", root) == operation.rank;
  gather(operation, is_root ? operation.writes(output) : Buffer(), input, int(root));
}

inline void scatter(Operation& operation, const at::Tensor& output, const std::vector<Tensors>& inputs, int64_t root) {
  const bool is_root = rank_in(operation, "root", root) == operation.rank;
  const Buffer source = is_root ? operation.reads_parts(each_like(output, only(inputs))) : Buffer();
  const Buffer target = operation.writes(output);
  operation.add(Collective::scatter, source, target, target.count, root * target.count).root = int(root);
}

inline void send(Operation& operation, const at::Tensor& tensor, int peer, uint64_t tag) {
  const Buffer source = operation.reads(tensor);
  Call& call = operation.add(Collective::send, source, {}, source.count);
  call.root = rank_in(operation, "the peer", peer);
  call.tag = tag;
}

inline void recv(Operation& operation, const at::Tensor& tensor, std::optional<int> peer, uint64_t tag) {
  const Buffer target = operation.writes(tensor);
  Call& call = operation.add(Collective::recv, {}, target, target.count);
  call.root = peer ? rank_in(operation, "the peer", *peer) : CCL_RS_ANY_SOURCE;
  call.tag = tag;
}

}  // namespace ccl_torch::collectives
