// One call of the C API, and PyTorch's types and operators in its terms.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include <complex>

#include "communicator.hpp"

namespace ccl_torch {

enum class Collective {
  allreduce,
  reduce,
  broadcast,
  allgather,
  allgatherv,
  reduce_scatter,
  alltoall,
  alltoallv,
  gather,
  scatter,
  barrier,
  send,
  recv,
};

// As the library names it.
inline const char* name_of(Collective collective) {
  constexpr const char* NAMES[] = {"allreduce",      "reduce",   "broadcast", "allgather", "allgatherv",
                                   "reduce_scatter", "alltoall", "alltoallv", "gather",    "scatter",
                                   "barrier",        "send",     "recv"};
  return NAMES[int(collective)];
}

inline bool is_transfer(Collective collective) {
  return collective == Collective::send || collective == Collective::recv;
}

// A complex element travels as two real ones, and a type that the library does not know as bytes.
inline ccl_rs_dtype dtype_of(at::ScalarType type) {
  switch (type) {
    case at::kChar: return CCL_RS_I8;
    case at::kBool:
    case at::kByte: return CCL_RS_U8;
    case at::kShort: return CCL_RS_I16;
    case at::kUInt16: return CCL_RS_U16;
    case at::kInt: return CCL_RS_I32;
    case at::kUInt32: return CCL_RS_U32;
    case at::kLong: return CCL_RS_I64;
    case at::kUInt64: return CCL_RS_U64;
    case at::kComplexHalf:
    case at::kHalf: return CCL_RS_F16;
    case at::kComplexFloat:
    case at::kFloat: return CCL_RS_F32;
    case at::kComplexDouble:
    case at::kDouble: return CCL_RS_F64;
    case at::kBFloat16: return CCL_RS_BF16;
    case at::kFloat8_e4m3fn: return CCL_RS_F8E4M3;
    case at::kFloat8_e5m2: return CCL_RS_F8E5M2;
    default: return CCL_RS_OPAQUE(c10::elementSize(type));
  }
}

template <typename Real>
int multiply_complex(void*, void* total, const void* next, size_t count) {
  for (size_t at = 0; at < count; at++) {
    static_cast<std::complex<Real>*>(total)[at] *= static_cast<const std::complex<Real>*>(next)[at];
  }
  return 0;
}

struct Call {
  Collective collective;
  const void* input = nullptr;
  void* output = nullptr;
  at::ScalarType type = at::kByte;
  // In elements of `type`, as are the two lists.
  size_t count = 0;
  std::vector<size_t> input_counts, output_counts;
  c10d::ReduceOp::RedOpType op = c10d::ReduceOp::SUM;
  double factor = 1;
  // Or the peer.
  int root = 0;
  uint64_t tag = 0;

  void set_operator(const c10d::ReduceOp& given) {
    using c10d::ReduceOp;
    op = given.op_;
    const bool is_linear = op == ReduceOp::SUM || op == ReduceOp::AVG || op == ReduceOp::PREMUL_SUM;
    const bool is_complex_product =
        op == ReduceOp::PRODUCT && (type == at::kComplexFloat || type == at::kComplexDouble);
    if (op > ReduceOp::PREMUL_SUM || (at::isComplexType(type) && !is_linear && !is_complex_product) ||
        (type == at::kBool && is_linear && op != ReduceOp::SUM)) {
      throw invalid("the operator is not defined for ", type, " tensors");
    }
    if (op != ReduceOp::PREMUL_SUM) return;
    const auto* supplement = static_cast<const c10d::NCCLPreMulSumSupplement*>(given.supplement_.get());
    if (!supplement) throw invalid("PREMUL_SUM has no factor");
    factor = supplement->tensor_factor.defined() ? supplement->tensor_factor.item<double>() : supplement->double_factor;
  }

  // With neither a queue nor a request, it returns when the call has ended.
  ccl_rs_status make(ccl_rs_comm* comm, const ccl_rs_queue* queue, ccl_rs_request** request) const {
    const bool is_complex = at::isComplexType(type);
    ccl_rs_dtype dtype = dtype_of(type);
    ccl_rs_op made = 0;
    if (op == c10d::ReduceOp::PREMUL_SUM) {
      ccl_rs_op_create_premul_sum(factor, &made);
    } else if (op == c10d::ReduceOp::PRODUCT && is_complex) {
      dtype = CCL_RS_OPAQUE(c10::elementSize(type));
      ccl_rs_op_create(dtype, type == at::kComplexFloat ? multiply_complex<float> : multiply_complex<double>, nullptr,
                       &made);
    } else {
      return make(comm, dtype, is_complex ? 2 : 1, built_in_operator(), queue, request);
    }
    if (!made) return ccl_rs_refuse(comm, name_of(collective), "its operator cannot be made");
    const auto status = make(comm, dtype, is_complex && dtype == dtype_of(type) ? 2 : 1, made, queue, request);
    ccl_rs_op_destroy(made);
    return status;
  }

 private:
  ccl_rs_op built_in_operator() const {
    switch (op) {
      case c10d::ReduceOp::AVG: return CCL_RS_AVG;
      case c10d::ReduceOp::PRODUCT: return type == at::kBool ? CCL_RS_MIN : CCL_RS_PROD;
      case c10d::ReduceOp::MIN: return CCL_RS_MIN;
      case c10d::ReduceOp::MAX: return CCL_RS_MAX;
      case c10d::ReduceOp::BAND: return CCL_RS_BIT_AND;
      case c10d::ReduceOp::BOR: return CCL_RS_BIT_OR;
      case c10d::ReduceOp::BXOR: return CCL_RS_BIT_XOR;
      default: return type == at::kBool ? CCL_RS_MAX : CCL_RS_SUM;
    }
  }

  // An element is `width` of `dtype`.
  ccl_rs_status make(ccl_rs_comm* comm, ccl_rs_dtype dtype, size_t width, ccl_rs_op reduction,
                     const ccl_rs_queue* queue, ccl_rs_request** request) const {
    const size_t n = count * width;
    const auto widened = [width](std::vector<size_t> counts) {
      for (size_t& part : counts) part *= width;
      return counts;
    };
    switch (collective) {
      case Collective::allreduce: return ccl_rs_allreduce(comm, input, output, n, dtype, reduction, queue, request);
      case Collective::reduce: return ccl_rs_reduce(comm, input, output, n, dtype, reduction, root, queue, request);
      case Collective::broadcast: return ccl_rs_broadcast(comm, input, output, n, dtype, root, queue, request);
      case Collective::allgather: return ccl_rs_allgather(comm, input, output, n, dtype, queue, request);
      case Collective::allgatherv:
        return ccl_rs_allgatherv(comm, input, output, widened(output_counts).data(), dtype, queue, request);
      case Collective::reduce_scatter:
        return ccl_rs_reduce_scatter(comm, input, output, n, dtype, reduction, queue, request);
      case Collective::alltoall: return ccl_rs_alltoall(comm, input, output, n, dtype, queue, request);
      case Collective::alltoallv:
        return ccl_rs_alltoallv(comm, input, widened(input_counts).data(), output, widened(output_counts).data(), dtype,
                                queue, request);
      case Collective::gather: return ccl_rs_gather(comm, input, output, n, dtype, root, queue, request);
      case Collective::scatter: return ccl_rs_scatter(comm, input, output, n, dtype, root, queue, request);
      case Collective::barrier: return ccl_rs_barrier(comm, queue, request);
      case Collective::send: return ccl_rs_send(comm, input, n, dtype, root, tag, queue, request);
      case Collective::recv: return ccl_rs_recv(comm, output, n, dtype, root, tag, queue, request);
    }
    return CCL_RS_INTERNAL_ERROR;
  }
};

// Starts all of `calls` together. If this throws, none runs.
inline void start_calls(Communicator& comm, c10::ArrayRef<Call> calls, const ccl_rs_queue* queue, Requests& requests) {
  const bool is_group = calls.size() > 1;
  if (is_group) comm.check(ccl_rs_group_start());
  std::optional<Error> refusal;
  for (const Call& call : calls) {
    ccl_rs_request* request = nullptr;
    const auto status = call.make(comm.handle, queue, &request);
    if (status == CCL_RS_OK) {
      requests.running.push_back(request);
    } else if (!refusal) {
      refusal = comm.error(status);
    }
  }
  const auto status = is_group ? ccl_rs_group_end() : CCL_RS_OK;
  if (refusal) comm.raise(std::make_exception_ptr(*refusal));
  comm.check(status);
}

}  // namespace ccl_torch
