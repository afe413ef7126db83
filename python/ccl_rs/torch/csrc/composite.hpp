// Operations that are made of others: the allreduce of a sparse tensor, and the monitored barrier.
#pragma once

#include "collectives.hpp"
#include "group.hpp"

namespace ccl_torch {

// The ranks' `part`s, of these numbers of rows, one below the other.
inline at::Tensor gather_rows(Group& group, const at::Tensor& part, const std::vector<int64_t>& rows) {
  auto shape = part.sizes().vec();
  shape[0] = std::accumulate(rows.begin(), rows.end(), int64_t(0));
  const at::Tensor whole = at::empty(shape, part.options());
  group.run({"ccl:sparse_all_reduce", c10d::OpType::_ALLREDUCE_SPARSE, part, false}, Collective::allgather,
            [&](Operation& operation) { collectives::allgather(operation, whole.split_with_sizes(rows), part); });
  return whole;
}

// Every rank gathers all entries, and adds them up in rank order. It blocks, as it needs their numbers.
inline WorkPointer allreduce_sparse_tensor(Group& group, const Tensors& tensors, const c10d::ReduceOp& op) {
  const bool averages = op.op_ == c10d::ReduceOp::AVG;
  if (group.is_in_batch() || (op.op_ != c10d::ReduceOp::SUM && !averages)) {
    return group.run({"ccl:all_reduce", c10d::OpType::ALLREDUCE}, Collective::allgather,
                     [](Operation&) { throw invalid("a sparse tensor takes SUM or AVG, and cannot be coalesced"); });
  }
  PlainDispatch plain;
  const int size = group.comm->size();
  const at::Tensor mine = (tensors.size() == 1 ? tensors.front() : collectives::combined(tensors, op.op_)).coalesce();
  std::vector<int64_t> header{mine._nnz(), mine.sparse_dim()};
  header.insert(header.end(), mine.sizes().begin(), mine.sizes().end());
  const at::Tensor headers =
      gather_rows(group, at::tensor(header, at::kLong).unsqueeze(0), std::vector<int64_t>(size, 1));
  std::vector<int64_t> entries;
  for (int rank = 0; rank < size; rank++) {
    const c10::IntArrayRef theirs(headers.const_data_ptr<int64_t>() + rank * header.size(), header.size());
    if (theirs.slice(1) != c10::IntArrayRef(header).slice(1)) {
      auto message = c10::str("all_reduce: the sparse tensor has the shape ", theirs.slice(2), " with ", theirs[1],
                              " sparse dimensions on rank ", rank, ", but ", mine.sizes(), " with ", mine.sparse_dim(),
                              " on rank ", group.comm->rank);
      throw blaming(CCL_RS_MISMATCH, std::move(message), rank, group.comm->global_ranks);
    }
    entries.push_back(theirs[0]);
  }
  const at::Tensor indices = gather_rows(group, mine._indices().t(), entries).t().contiguous();
  const at::Tensor values = gather_rows(group, mine._values(), entries);
  group.synchronize_device();
  const at::Tensor total = at::_sparse_coo_tensor_with_dims_and_tensors(mine.sparse_dim(), mine.dense_dim(),
                                                                        mine.sizes(), indices, values, mine.options())
                               .coalesce();
  for (const at::Tensor& tensor : tensors) tensor.copy_(averages ? total / size : total);
  return group.ended(tensors);
}

// Any barrier of ours names a missing rank. This one has the words that callers know from Gloo. To name all that
// are missing, rank 0 also takes a message from each.
inline void monitored_barrier(Group& group, Milliseconds timeout, bool names_all) {
  // PyTorch's own tags have 32 bits.
  constexpr uint64_t TAG = uint64_t(1) << 32;
  const Communicator& comm = *group.comm;
  std::vector<std::pair<int, WorkPointer>> messages;
  for (int rank = 1; names_all && rank < comm.size(); rank++) {
    const at::Tensor nothing = at::empty({0}, at::kByte);
    if (comm.rank == 0) {
      const auto receive = [&](Operation& operation) { collectives::recv(operation, nothing, rank, TAG); };
      messages.emplace_back(rank, group.run({"ccl:recv", c10d::OpType::RECV}, Collective::recv, receive));
    } else if (comm.rank == rank) {
      const auto send = [&](Operation& operation) { collectives::send(operation, nothing, 0, TAG); };
      messages.emplace_back(0, group.run({"ccl:send", c10d::OpType::SEND}, Collective::send, send));
    }
  }
  const auto has_come = [](const WorkPointer& message) {
    try {
      return message->wait();
    } catch (const Error&) {
      return false;
    }
  };
  try {
    // Gloo fails at once on a timeout of 0, which to the library is none.
    const auto limit = timeout.count() == 0 ? Milliseconds(1) : timeout;
    group.run({"ccl:barrier", c10d::OpType::BARRIER, {}, false, limit}, Collective::barrier,
              [](Operation& operation) { operation.add(Collective::barrier, {}, {}, 0); });
  } catch (Error& error) {
    if (error.status != CCL_RS_TIMEOUT) throw;
    std::vector<int64_t> missing;
    for (const auto& [rank, message] : messages) {
      if (comm.rank == 0 && !has_come(message)) missing.push_back(comm.global_ranks[rank]);
    }
    const auto who = missing.empty() ? c10::str("Rank ", error.rank) : "Ranks " + c10::Join(", ", missing);
    error.msg = c10::str("Rank ", comm.global_ranks[comm.rank], " timed out in monitoredBarrier. ", who,
                         " failed to pass monitoredBarrier: ", error.msg);
    throw;
  }
  for (const auto& [rank, message] : messages) message->wait();
}

}  // namespace ccl_torch
