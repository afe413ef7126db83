// PyTorch's interface to a backend, on a `Group`.
// Versions of PyTorch have different names for some methods. Those are all defined, without `override`.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <set>

#include "composite.hpp"
#include "rendezvous.hpp"

namespace ccl_torch {

// The name under which PyTorch has registered the default group. Shrinking changes it.
struct DefaultGroup {
  std::mutex mutex;
  std::string name = "0";
};

class Backend : public c10d::Backend {
 public:
  using Lists = std::vector<Tensors>;
  using OpType = c10d::OpType;
  using Pointer = c10::intrusive_ptr<c10d::Backend>;

  struct Role {
    // "gloo" or "nccl" where it stands in for that, else "ccl".
    std::string asked_for;
    bool is_default = false;
    // It connects only in `reconfigure`.
    bool is_reconfigurable = false;
  };

  Backend(c10::intrusive_ptr<c10d::Store> store, const Members& members, Role role)
      : c10d::Backend(members.rank, int(members.global_ranks.size())),
        store_(std::move(store)),
        role_(std::move(role)),
        recovers_(members.recovers),
        options_(c10::make_intrusive<Options>("ccl", members.timeout)) {
    options_->global_ranks_in_group.assign(members.global_ranks.begin(), members.global_ranks.end());
    if (role_.is_reconfigurable) {
      reconfigure_handle_ = UniqueIdStore::create();
    } else {
      group_ = Group::create(join_through(store_, members));
    }
    init();
  }

  ~Backend() override {
    if (group_ && group_->is_inherited()) {
      // Its locks and threads are the parent's.
      new std::shared_ptr<Group>(std::move(group_));
    } else if (group_) {
      group_->leave(false);
    }
  }

  const std::string getBackendName() const override { return "ccl"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return c10::make_intrusive<Options>(*options_); }

  void setGroupUid(const std::string& name) override {
    c10d::Backend::setGroupUid(name);
    if (!role_.is_default) return;
    auto& default_group = per_process<DefaultGroup>();
    std::lock_guard lock(default_group.mutex);
    default_group.name = name;
  }

  WorkPointer allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override {
    if (!tensors.empty() && tensors.front().is_sparse()) {
      return allreduce_sparse_tensor(*group(), tensors, opts.reduceOp);
    }
    return run("ccl:all_reduce", OpType::ALLREDUCE, Collective::allreduce, tensors, opts,
               [&](Operation& operation) { collectives::allreduce(operation, tensors, opts.reduceOp); });
  }

  WorkPointer allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) override {
    return allreduce(tensors, opts);
  }

  WorkPointer allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& opts) override {
    return run("ccl:all_reduce", OpType::ALLREDUCE_COALESCED, Collective::allreduce, tensors, opts,
               [&](Operation& operation) { collectives::allreduce_each(operation, tensors, opts.reduceOp); });
  }

  WorkPointer reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override {
    return run("ccl:reduce", OpType::REDUCE, Collective::reduce, tensors, opts, [&](Operation& operation) {
      collectives::reduce(operation, collectives::only(tensors), opts.reduceOp, opts.rootRank);
    });
  }

  WorkPointer broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override {
    return run("ccl:broadcast", OpType::BROADCAST, Collective::broadcast, tensors, opts, [&](Operation& operation) {
      collectives::broadcast(operation, tensors, opts.rootRank, opts.rootTensor);
    });
  }

  WorkPointer allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) override {
    return run("ccl:all_gather", OpType::ALLGATHER, Collective::allgather, inputs, opts,
               [&](Operation& operation) { collectives::allgather(operation, outputs, inputs); });
  }

  WorkPointer allgather_coalesced(Lists& by_rank, Tensors& inputs, const c10d::AllgatherOptions& opts) override {
    return run("ccl:all_gather", OpType::ALLGATHER_COALESCED, Collective::allgather, inputs, opts,
               [&](Operation& operation) {
                 for (const Tensors& outputs : by_rank) collectives::check_pairs(outputs, inputs);
                 for (size_t at = 0; at < inputs.size(); at++) {
                   Tensors parts;
                   for (const Tensors& outputs : by_rank) parts.push_back(outputs[at]);
                   collectives::allgather(operation, parts, inputs[at]);
                 }
               });
  }

  WorkPointer all_gather_single(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& opts) {
    return run("ccl:all_gather", OpType::_ALLGATHER_BASE, Collective::allgather, input, opts,
               [&](Operation& operation) { collectives::allgather(operation, output, input); });
  }

  WorkPointer all_gather_single_coalesced(Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) {
    return run("ccl:all_gather", OpType::COALESCED, Collective::allgather, inputs, opts, [&](Operation& operation) {
      collectives::check_pairs(outputs, inputs);
      for (size_t at = 0; at < inputs.size(); at++) collectives::allgather(operation, outputs[at], inputs[at]);
    });
  }

  WorkPointer reduce_scatter(Tensors& outputs, Lists& inputs, const c10d::ReduceScatterOptions& opts) override {
    return run("ccl:reduce_scatter", OpType::REDUCE_SCATTER, Collective::reduce_scatter, first_of(inputs), opts,
               [&](Operation& operation) {
                 collectives::reduce_scatter(operation, collectives::only(outputs), collectives::only(inputs),
                                             opts.reduceOp);
               });
  }

  WorkPointer reduce_scatter_single(at::Tensor& output, at::Tensor& input, const c10d::ReduceScatterOptions& opts) {
    return run("ccl:reduce_scatter", OpType::_REDUCE_SCATTER_BASE, Collective::reduce_scatter, input, opts,
               [&](Operation& operation) { collectives::reduce_scatter(operation, output, input, opts.reduceOp); });
  }

  WorkPointer reduce_scatter_single_coalesced(Tensors& outputs, Tensors& inputs,
                                              const c10d::ReduceScatterOptions& opts) {
    return run("ccl:reduce_scatter", OpType::COALESCED, Collective::reduce_scatter, inputs, opts,
               [&](Operation& operation) {
                 collectives::check_pairs(outputs, inputs);
                 for (size_t at = 0; at < inputs.size(); at++) {
                   collectives::reduce_scatter(operation, outputs[at], inputs[at], opts.reduceOp);
                 }
               });
  }

  WorkPointer alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) override {
    return run("ccl:all_to_all", OpType::ALLTOALL, Collective::alltoallv, inputs, opts,
               [&](Operation& operation) { collectives::alltoall(operation, outputs, inputs); });
  }

  WorkPointer all_to_all_single(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_rows,
                                std::vector<int64_t>& input_rows, const c10d::AllToAllOptions& opts) {
    return run("ccl:all_to_all", OpType::ALLTOALL_BASE, Collective::alltoall, input, opts,
               [&](Operation& operation) { collectives::alltoall(operation, output, input, output_rows, input_rows); });
  }

  WorkPointer gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) override {
    return run("ccl:gather", OpType::GATHER, Collective::gather, inputs, opts, [&](Operation& operation) {
      collectives::gather(operation, outputs, collectives::only(inputs), opts.rootRank);
    });
  }

  WorkPointer gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& opts) {
    return run("ccl:gather", OpType::GATHER, Collective::gather, input, opts,
               [&](Operation& operation) { collectives::gather(operation, output, input, opts.rootRank); });
  }

  WorkPointer scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& opts) override {
    return run("ccl:scatter", OpType::SCATTER, Collective::scatter, first_of(inputs), opts, [&](Operation& operation) {
      collectives::scatter(operation, collectives::only(outputs), inputs, opts.rootRank);
    });
  }

  WorkPointer _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& opts) {
    return all_gather_single(output, input, opts);
  }

  WorkPointer allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) {
    return all_gather_single_coalesced(outputs, inputs, opts);
  }

  WorkPointer _reduce_scatter_base(at::Tensor& output, at::Tensor& input, const c10d::ReduceScatterOptions& opts) {
    return reduce_scatter_single(output, input, opts);
  }

  WorkPointer reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                              const c10d::ReduceScatterOptions& opts) {
    return reduce_scatter_single_coalesced(outputs, inputs, opts);
  }

  WorkPointer alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_rows,
                            std::vector<int64_t>& input_rows, const c10d::AllToAllOptions& opts) {
    return all_to_all_single(output, input, output_rows, input_rows, opts);
  }

  WorkPointer gather_into_tensor(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& opts) {
    return gather_single(output, input, opts);
  }

  WorkPointer barrier(const c10d::BarrierOptions& opts) override {
    // Programs that time GPU work count on this, as NCCL's barrier does it.
    if (!opts.asyncOp) group()->synchronize_device();
    return run("ccl:barrier", OpType::BARRIER, Collective::barrier, {}, opts,
               [](Operation& operation) { operation.add(Collective::barrier, {}, {}, 0); });
  }

  void monitoredBarrier(const c10d::BarrierOptions& opts, bool wait_all_ranks) override {
    monitored_barrier(*group(), opts.timeout, wait_all_ranks);
  }

  WorkPointer send(Tensors& tensors, int peer, int tag) override {
    return run({"ccl:send", OpType::SEND, tensors}, Collective::send, [&](Operation& operation) {
      collectives::send(operation, collectives::only(tensors), peer, uint32_t(tag));
    });
  }

  WorkPointer recv(Tensors& tensors, int peer, int tag) override {
    return run({"ccl:recv", OpType::RECV, tensors}, Collective::recv, [&](Operation& operation) {
      collectives::recv(operation, collectives::only(tensors), peer, uint32_t(tag));
    });
  }

  WorkPointer recvAnysource(Tensors& tensors, int tag) override {
    return run({"ccl:recv", OpType::RECVANYSOURCE, tensors}, Collective::recv, [&](Operation& operation) {
      collectives::recv(operation, collectives::only(tensors), std::nullopt, uint32_t(tag));
    });
  }

  // `batch_isend_irecv` asks this. On a GPU its calls have to start together, and give one work as with NCCL.
  // Programs for the CPU expect a work for each call, as Gloo gives.
  bool supportsCoalescing() const override { return role_.asked_for != "gloo" && ask_python("is_cuda_in_use", false); }

  void startCoalescing() override { group()->start_batch(); }
  WorkPointer endCoalescing() override { return group()->end_batch(); }

  void setSequenceNumberForGroup() {}
  uint64_t getSequenceNumberForGroup() override { return flight_recorder().operations(*group()->record); }

  void setTimeout(Milliseconds timeout) override {
    options_->timeout = timeout;
    if (const auto group = connected()) group->comm->set_timeout(timeout);
  }

  c10d::ErrorType getError() override {
    const auto group = connected();
    const auto status = group ? group->comm->report_failure() : CCL_RS_OK;
    if (status == CCL_RS_OK) return c10d::ErrorType::SUCCESS;
    return status == CCL_RS_TIMEOUT ? c10d::ErrorType::TIMEOUT : c10d::ErrorType::COMM_ERROR;
  }

  void set_wire(const std::string& wire) {
    const auto comm = group()->comm;
    WithoutGil without_gil;
    comm->check(ccl_rs_comm_set_wire(comm->handle, wire.c_str()));
  }

  void check_device_calls() { group()->check_device_calls(); }

  void abort() override {
    if (const auto group = connected()) group->abort();
  }

  void shutdown() override {
    if (const auto group = connected()) group->leave(true);
  }

  bool supportsSplitting() const override { return true; }

  // Ranks that stay out have no part in it.
  Pointer split(const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
                const c10::intrusive_ptr<Options>& opts) override {
    const auto own = std::find(ranks.begin(), ranks.end(), rank_);
    if (own == ranks.end()) return nullptr;
    Members members{int(own - ranks.begin()), {}, (opts ? opts : options_)->timeout, recovers_};
    for (int rank : ranks) members.global_ranks.push_back(group()->comm->global_ranks.at(rank));
    return c10::make_intrusive<Backend>(store, members, Role{role_.asked_for});
  }

  bool supportsShrinking() const override { return true; }

  // The ranks that remain meet anew, so it does not matter whether the others live. PyTorch then ends this group.
  Pointer shrink(const std::vector<int64_t>& excluded, int flags, const c10::intrusive_ptr<Options>& opts) override {
    constexpr int SHRINK_ABORT = 1;
    Members members{-1, {}, (opts ? opts : options_)->timeout, true};
    for (int rank = 0; rank < size_; rank++) {
      if (std::find(excluded.begin(), excluded.end(), rank) != excluded.end()) continue;
      const int next = int(members.global_ranks.size());
      if (rank == rank_) members.rank = next;
      members.global_ranks.push_back(role_.is_default ? next : group()->comm->global_ranks[rank]);
    }
    if (members.rank < 0) throw invalid("shrink_group: rank ", rank_, " is excluded, and so must not call it");
    const auto store = c10::make_intrusive<c10d::PrefixStore>("without " + c10::Join(",", excluded), store_);
    auto shrunk = c10::make_intrusive<Backend>(store, members, Role{role_.asked_for, role_.is_default});
    // Only now have all remaining ranks stopped using this group.
    if (flags & SHRINK_ABORT || getError() != c10d::ErrorType::SUCCESS) abort();
    return shrunk;
  }

#ifdef C10D_BACKEND_HAS_RECONFIGURE
  bool supportsReconfigure() const override { return true; }

  c10d::ReconfigureHandle get_reconfigure_handle() const override {
    if (!role_.is_reconfigurable)
      throw Error(CCL_RS_INVALID_USAGE, "the group was made without enable_reconfigure=True");
    return reconfigure_handle_;
  }

  // If it fails, the group stays as it was.
  WorkPointer reconfigure(const c10d::ReconfigureOptions& opts) override {
    auto handles =
        std::visit([](const auto& all) { return std::vector<std::string>(all.begin(), all.end()); }, opts.handles);
    if (!std::holds_alternative<std::vector<std::string>>(opts.handles)) std::sort(handles.begin(), handles.end());
    const auto own = std::find(handles.begin(), handles.end(), get_reconfigure_handle());
    if (own == handles.end() || std::set(handles.begin(), handles.end()).size() != handles.size()) {
      throw invalid("reconfigure: the handles have to include this rank's own, and each only once");
    }
    UniqueIdStore store(handles.front(), c10::str(opts.uuid, "/"));
    if (!used_uuids_.insert(opts.uuid).second)
      throw invalid("reconfigure: the uuid ", opts.uuid, " has been used already");
    Members members{int(own - handles.begin()), std::vector<int64_t>(handles.size()),
                    opts.timeout.value_or(options_->timeout), true};
    std::iota(members.global_ranks.begin(), members.global_ranks.end(), 0);

    WithoutGil without_gil;
    const auto next = Group::create(store.join(members));
    next->comm->set_timeout(options_->timeout);
    std::unique_lock lock(mutex_);
    const auto last = std::exchange(group_, next);
    rank_ = next->comm->rank;
    size_ = next->comm->size();
    options_->global_ranks_in_group.assign(members.global_ranks.begin(), members.global_ranks.end());
    is_named_ = false;
    lock.unlock();
    if (last) {
      last->abort();
      last->leave(false);
    }
    return next->ended({});
  }
#endif

 private:
  static at::TensorList first_of(const Lists& lists) { return lists.empty() ? at::TensorList() : lists.front(); }

  std::shared_ptr<Group> connected() {
    std::lock_guard lock(mutex_);
    return group_;
  }

  std::shared_ptr<Group> group() {
    std::lock_guard lock(mutex_);
    if (!group_) throw Error(CCL_RS_INVALID_USAGE, "the group has no members until it has been reconfigured");
    // PyTorch names a backend after making it, and does not tell it of the description.
    if (!std::exchange(is_named_, true)) flight_recorder().rename(*group_->record, getGroupUid(), getGroupDesc());
    return group_;
  }

  WorkPointer run(const Description& description, Collective collective, Describe describe) {
    return group()->run(description, collective, describe);
  }

  template <typename CallOptions>
  WorkPointer run(const char* label, OpType type, Collective collective, at::TensorList inputs, const CallOptions& opts,
                  Describe describe) {
    return run({label, type, inputs, opts.asyncOp, opts.timeout}, collective, describe);
  }

  const c10::intrusive_ptr<c10d::Store> store_;
  const Role role_;
  const bool recovers_;
  const c10::intrusive_ptr<Options> options_;
  std::string reconfigure_handle_;
  std::set<int64_t> used_uuids_;
  std::mutex mutex_;
  std::shared_ptr<Group> group_;
  bool is_named_ = false;
};

}  // namespace ccl_torch
