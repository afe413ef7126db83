// The translation of one call to ccl_rs.h.
#pragma once

#include "buffers.hpp"
#include "custom_reduction.hpp"
#include "event.hpp"

#include <algorithm>
#include <future>
#include <numeric>

namespace ccl {
inline namespace rs {
namespace detail {

using counts = std::vector<size_t>;

class call {
public:
    call(const char *name, const communicator &comm, const stream &on, const attribute_values &attr,
         const vector_class<event> &deps)
        : name_(name), comm_(*comm.state()), attr_(attr), queue_(on.state()), operation_(std::make_shared<operation>()) {
        operation_->comm = comm.state();
        operation_->queue = queue_;
        operation_->is_collective = std::strcmp(name, "send") != 0 && std::strcmp(name, "recv") != 0;
        operation_->is_recorded = queue_ && queue_->is_recording();
        operation_->is_synchronous = (attr.synchronous || comm_.synchronous) && !operation_->is_recorded;
        if (!deps.empty()) refusing("a dependency failed", [&] { follow(deps); });
        if (queue_) raw_queue_.handle = queue_->address;
        if (!attr_.match_id.empty()) check(ccl_rs_set_match_id(attr_.match_id.c_str()));
    }

    call(const call &) = delete;

    ~call() {
        if (!attr_.match_id.empty()) ccl_rs_set_match_id(nullptr);
    }

    // It always blocks, as oneCCL's does, and programs leave out the wait.
    event barrier() {
        operation_->is_synchronous = !operation_->is_recorded;
        return made(ccl_rs_barrier(comm_.handle, queue(), request()));
    }

    event broadcast(const parts &input, const parts &output, size_t count, datatype dtype, int root) {
        const void *from = source(input, root == comm_.rank ? 1 : 0, count, dtype);
        void *to = target(output, 1, count, dtype);
        return made(ccl_rs_broadcast(comm_.handle, from, to, count, type(dtype), root, queue(), request()));
    }

    event send(const parts &input, size_t count, datatype dtype, int peer) {
        const void *from = source(input, 1, count, dtype);
        return made(ccl_rs_send(comm_.handle, from, count, type(dtype), peer, tag(), queue(), request()));
    }

    event recv(const parts &output, size_t count, datatype dtype, int peer) {
        if (peer < 0) refuse("peer is " + std::to_string(peer));
        void *to = target(output, 1, count, dtype);
        return made(ccl_rs_recv(comm_.handle, to, count, type(dtype), peer, tag(), queue(), request()));
    }

    event allreduce(const parts &input, const parts &output, size_t count, datatype dtype, reduction rtype) {
        const auto it = reducing(input, 1, output, true, count, dtype, rtype);
        return made(ccl_rs_allreduce(comm_.handle, it.input, it.output, it.count, it.dtype, it.op, queue(), request()));
    }

    event reduce(const parts &input, const parts &output, size_t count, datatype dtype, reduction rtype, int root) {
        const auto it = reducing(input, 1, output, root == comm_.rank, count, dtype, rtype);
        return made(ccl_rs_reduce(comm_.handle, it.input, it.output, it.count, it.dtype, it.op, root, queue(), request()));
    }

    event reduce_scatter(const parts &input, const parts &output, size_t count, datatype dtype, reduction rtype) {
        auto it = reducing(input, size(), output, true, count, dtype, rtype);
        // The result goes to the start of the input, as with MPI_IN_PLACE.
        if (rtype != reduction::custom && it.input && it.input == it.output && comm_.rank > 0)
            it.input = copy_in(input, counts(size(), count), dtype);
        return made(ccl_rs_reduce_scatter(comm_.handle, it.input, it.output, it.count, it.dtype, it.op, queue(), request()));
    }

    event allgather(parts input, const parts &output, size_t count, datatype dtype) {
        if (input.is(output)) input.packed.skip(rank() * count, width(dtype));
        const void *from = source(input, 1, count, dtype);
        void *to = target(output, size(), count, dtype);
        return made(ccl_rs_allgather(comm_.handle, from, to, count, type(dtype), queue(), request()));
    }

    event allgatherv(parts input, size_t count, const parts &output, const counts &each, datatype dtype) {
        require_each_rank(each.size(), "recv_counts");
        if (count != each[rank()])
            refuse("send_count is " + std::to_string(count) + ", but this rank's entry of recv_counts is " +
                   std::to_string(each[rank()]));
        // Horovod says "in place" with two equal pointers.
        if (input.is(output))
            input.packed.skip(std::accumulate(each.begin(), each.begin() + comm_.rank, size_t{0}), width(dtype));
        const void *from = source(input, 1, count, dtype);
        void *to = is_usable(output) ? output.packed.address : copy_out(output, each, dtype);
        return made(ccl_rs_allgatherv(comm_.handle, from, to, each.data(), type(dtype), queue(), request()));
    }

    event gather(parts input, const parts &output, size_t count, datatype dtype, int root) {
        const bool is_root = root == comm_.rank;
        if (is_root && input.is(output)) input.packed.skip(rank() * count, width(dtype));
        const void *from = source(input, 1, count, dtype);
        void *to = target(output, is_root ? size() : 0, count, dtype);
        return made(ccl_rs_gather(comm_.handle, from, to, count, type(dtype), root, queue(), request()));
    }

    event scatter(const parts &input, const parts &output, size_t count, datatype dtype, int root) {
        const bool is_root = root == comm_.rank;
        // With equal pointers the root's part goes to the start of the input, as in reduce_scatter.
        const void *from = is_root && root > 0 && input.is(output) ? copy_in(input, counts(size(), count), dtype)
                                                                   : source(input, is_root ? size() : 0, count, dtype);
        void *to = target(output, 1, count, dtype);
        return made(ccl_rs_scatter(comm_.handle, from, to, count, type(dtype), root, queue(), request()));
    }

    event alltoall(const parts &input, const parts &output, size_t count, datatype dtype) {
        const void *from = source(input, size(), count, dtype);
        void *to = target(output, size(), count, dtype);
        return made(ccl_rs_alltoall(comm_.handle, from, to, count, type(dtype), queue(), request()));
    }

    event alltoallv(const parts &input, const counts &sent, const parts &output, const counts &received, datatype dtype) {
        require_each_rank(sent.size(), "send_counts");
        require_each_rank(received.size(), "recv_counts");
        const void *from = is_usable(input) && !input.is(output) ? input.packed.address : copy_in(input, sent, dtype);
        void *to = is_usable(output) ? output.packed.address : copy_out(output, received, dtype);
        return made(ccl_rs_alltoallv(comm_.handle, from, sent.data(), to, received.data(), type(dtype), queue(), request()));
    }

private:
    struct reduced {
        const void *input;
        void *output;
        size_t count;
        ccl_rs_dtype dtype;
        ccl_rs_op op;
    };

    size_t rank() const { return static_cast<size_t>(comm_.rank); }
    size_t size() const { return static_cast<size_t>(comm_.size); }
    uint64_t tag() const { return static_cast<uint32_t>(attr_.group_id) + 1u; }
    const ccl_rs_queue *queue() const { return operation_->queue ? &raw_queue_ : nullptr; }

    // On a stream it is the queue that waits for the dependencies, and not the host.
    void follow(const vector_class<event> &deps) {
        std::vector<std::shared_ptr<native_event>> natives;
        // On an out-of-order queue the library blocks while a host task is pending, and any dependency may be one.
        // A group keeps to the caller's queue, since only the sends and receives of one queue start together.
        if (queue_ && !queue_->is_in_order() && !operation_->is_recorded && !current_group()) {
            natives.push_back(queue_->mark());
            operation_->callers_queue = queue_;
            operation_->queue = queue_ = comm_.stand_in_for(queue_);
        }
        for (const auto &dependency : deps) {
            const operation *other = dependency.state();
            if (!other) continue;
            if (runs_before_this_in_group(*other)) follows_in_group_ = true;
            else if (queue_ && other->passed && !other->failure) natives.push_back(other->passed);
            else if (queue_ && !operation_->is_recorded && ends_unattended(*other)) follow_host_call(*other);
            else dependency.wait();
        }
        if (!natives.empty()) queue_->await(natives);
    }

    // A communicator's collectives keep their order, so one that writes the caller's own buffer needs no wait.
    bool runs_before_this_in_group(const operation &other) const {
        return other.in_open_group && other.comm == operation_->comm && other.is_collective &&
               operation_->is_collective && !other.staged && !other.queue == !queue_;
    }

    // Whether it is a running call on the host whose result needs no wait to reach its buffer.
    static bool ends_unattended(const operation &other) {
        return other.request && !other.queue && !other.staged && !other.in_open_group;
    }

    void follow_host_call(const operation &other) {
        auto *ended = new std::promise<void>();
        const std::shared_future<void> end = ended->get_future();
        const auto notify = [](void *promise) {
            const std::unique_ptr<std::promise<void>> owned(static_cast<std::promise<void> *>(promise));
            owned->set_value();
        };
        const auto status = ccl_rs_request_notify(other.request, notify, ended);
        if (status != CCL_RS_OK) delete ended;
        check(status);
        // The library checks its handles, so these two may be destroyed before the task runs.
        ccl_rs_comm *const theirs = other.comm->handle, *const ours = comm_.handle;
        queue_->run_on_host([end, theirs, ours] {
            end.wait();
            const auto outcome = ccl_rs_comm_check(theirs);
            if (outcome != CCL_RS_OK && outcome != CCL_RS_INVALID_ARGUMENT && theirs != ours) ccl_rs_comm_abort(ours);
        });
    }

    // Null for a blocking call on the host, and for a recorded one, which ends as often as it is replayed.
    ccl_rs_request **request() {
        const bool blocks_on_host = !operation_->queue && operation_->is_synchronous && !current_group();
        return blocks_on_host || operation_->is_recorded ? nullptr : &operation_->request;
    }

    event made(ccl_rs_status status) {
        auto *group = current_group();
        if (status != CCL_RS_OK || (!operation_->queue && !operation_->request)) {
            operation_->end(status);
        } else if (group) {
            operation_->in_open_group = true;
            group->operations.push_back(operation_);
        } else if (operation_->queue) {
            operation_->finish_queueing();
            if (operation_->is_synchronous) operation_->advance(true);
        }
        if (operation_->failure) std::rethrow_exception(operation_->failure);
        return event(std::move(operation_));
    }

    [[noreturn]] void refuse(const std::string &reason) const {
        ccl_rs_refuse(comm_.handle, name_, reason.c_str());
        throw invalid_argument("", name_, reason);
    }

    template <class Action> void refusing(const char *what, Action action) const {
        try {
            action();
        } catch (const std::exception &thrown) {
            refuse(what + std::string(": ") + thrown.what());
        }
    }

    void require_each_rank(size_t entries, const char *argument) const {
        if (entries != size())
            refuse(argument + (" has " + std::to_string(entries)) + " entries, but there are " + std::to_string(size()) + " ranks");
    }

    size_t width(datatype dtype) const {
        if (const size_t bytes = size_of(dtype)) return bytes;
        refuse(not_registered(dtype));
    }

    ccl_rs_dtype type(datatype dtype) const {
        return is_built_in(dtype) ? static_cast<ccl_rs_dtype>(dtype) : CCL_RS_OPAQUE(width(dtype));
    }

    staging &staged() {
        if (follows_in_group_) refuse("a call that copies its buffers cannot depend on a call of its open group");
        if (!operation_->staged) operation_->staged.reset(new staging);
        return *operation_->staged;
    }

    // Memory where the call runs: on its queue's device, or on the host.
    char *allocate(const counts &each, size_t element_bytes) {
        size_t total = 0, bytes;
        bool fits = true;
        for (size_t count : each) fits &= !__builtin_add_overflow(total, count, &total);
        fits = fits && !__builtin_mul_overflow(total, element_bytes, &bytes) && bytes < PTRDIFF_MAX;
        auto &stage = staged();
        if (fits && operation_->queue) {
            if (auto *block = comm_.scratch.take(queue_, bytes)) {
                stage.on_device.push_back(block);
                return block->memory;
            }
        } else if (fits) {
            stage.on_host.emplace_back(new (std::nothrow) char[bytes]());
            if (stage.on_host.back()) return stage.on_host.back().get();
        }
        refuse("there is no memory for a copy of so many elements");
    }

    // Each part that is not empty.
    std::vector<span> spans(const parts &buffer, const counts &each, datatype dtype) const {
        if (!buffer.is_packed) require_each_rank(buffer.apart.size(), "a vector of buffers");
        std::vector<span> found;
        place next = buffer.packed;
        for (size_t at = 0; at < each.size(); at++) {
            if (each[at] == 0) continue;
            if (!buffer.is_packed) next = buffer.apart[at];
            if (next.is_null()) refuse("the buffer for rank " + std::to_string(at) + " is null");
            check_place(next, each[at]);
            if (buffer.is_packed && !found.empty()) found.back().elements += each[at];
            else found.push_back({next, each[at]});
            next.skip(each[at], width(dtype));
        }
        return found;
    }

    void check_place(const place &start, size_t elements) const {
        if (start.object && (start.index > start.object->count || elements > start.object->count - start.index))
            refuse("a sycl::buffer of " + std::to_string(start.object->count) + " elements is too short for the call");
        const auto &context = comm_.in_context.state();
        if (!queue_ && context && start.address && context->is_device_memory(start.address))
            refuse("a buffer is device memory, so the call needs a stream");
    }

    // A copy is made at once, and would miss what an earlier call of the open group has yet to write.
    void check_is_not_pending(const std::vector<span> &inputs) const {
        const auto *group = current_group();
        for (const auto &input : inputs) {
            if (!group || !input.start.object) continue;
            for (const auto &earlier : group->operations) {
                if (!earlier->staged) continue;
                const auto &written = earlier->staged->written;
                if (std::count(written.begin(), written.end(), input.start.object->identity))
                    refuse("it reads a sycl::buffer, or a part of one, that an earlier call of its open group writes");
            }
        }
    }

    copier copier_of(datatype dtype) const { return {queue_, !operation_->queue, width(dtype)}; }

    char *copy_in(const parts &input, const counts &each, datatype dtype) {
        char *const copy = allocate(each, width(dtype));
        const auto sources = spans(input, each, dtype);
        check_is_not_pending(sources);
        const auto copies = copier_of(dtype);
        refusing("cannot copy its input", [&] { copies.pack(sources, copy); });
        return copy;
    }

    char *copy_out(const parts &output, const counts &each, datatype dtype) {
        char *const copy = allocate(each, width(dtype));
        const auto targets = spans(output, each, dtype);
        const auto copies = copier_of(dtype);
        for (const auto &target : targets)
            if (target.start.object) staged().written.push_back(target.start.object->identity);
        staged().deliver = [copy, targets, copies] { copies.unpack(copy, targets); };
        return copy;
    }

    // Whether the library can work on the buffer itself.
    bool is_usable(const parts &buffer) const {
        if (!buffer.is_pointer() || queue_ != operation_->queue) return false;
        check_place(buffer.packed, 0);
        return true;
    }

    // These give what the library takes for a buffer of so many equal parts. With none, this rank does not use it.
    const void *source(const parts &input, size_t part_count, size_t count, datatype dtype) {
        if (part_count == 0) return nullptr;
        return is_usable(input) ? input.packed.address : copy_in(input, counts(part_count, count), dtype);
    }

    void *target(const parts &output, size_t part_count, size_t count, datatype dtype) {
        if (part_count == 0) return nullptr;
        return is_usable(output) ? output.packed.address : copy_out(output, counts(part_count, count), dtype);
    }

    ccl_rs_op operator_of(reduction rtype, datatype dtype) const {
        if (rtype >= reduction::sum && rtype <= reduction::avg) return static_cast<ccl_rs_op>(rtype);
        std::lock_guard<std::mutex> lock(comm_.mutex);
        const auto found = comm_.reductions.find(rtype);
        if (found == comm_.reductions.end() || found->second.second != dtype)
            refuse("this communicator has no reduction " + std::to_string(static_cast<int>(rtype)) + " for that datatype");
        return found->second.first;
    }

    reduced reducing(const parts &input, size_t part_count, const parts &output, bool has_output, size_t count,
                     datatype dtype, reduction rtype) {
        if (rtype == reduction::custom) leave_the_queue();
        const void *from = source(input, part_count, count, dtype);
        void *to = target(output, has_output ? 1 : 0, count, dtype);
        if (rtype == reduction::custom) return reducing_by_function(from, part_count, to, has_output, count, dtype);
        return {from, to, count, type(dtype), operator_of(rtype, dtype)};
    }

    // A reduction_fn is host code. So the host waits for the queue, and makes a blocking call on copies.
    void leave_the_queue() {
        if (!queue_) return;
        if (operation_->is_recorded) refuse("a SYCL graph cannot replay a reduction_fn");
        operation_->queue = nullptr;
        operation_->is_synchronous = true;
    }

    reduced reducing_by_function(const void *input, size_t part_count, void *output, bool has_output, size_t count,
                                 datatype dtype) {
        if (!attr_.reduction_fn.get()) refuse("reduction::custom needs the attribute reduction_fn");
        if (width(dtype) > custom_reduction::most_bytes) refuse("a reduction_fn takes elements of at most 1008 bytes");
        if (count > PTRDIFF_MAX) refuse("count overflows");
        if (count > 0 && (!input || (has_output && !output))) refuse(input ? "recv_buf is null" : "send_buf is null");

        auto &stage = staged();
        auto *custom = new custom_reduction{attr_.reduction_fn.get(), dtype, attr_.match_id, stage.guarded, width(dtype), count, CCL_RS_SUM};
        stage.reduction.reset(custom);
        char *from = allocate(counts(part_count, custom->blocks()), custom->block_bytes());
        char *to = from + (part_count > 1 ? rank() * custom->blocks() * custom->block_bytes() : 0);
        custom->pack(static_cast<const char *>(input), part_count, from);
        if (has_output) {
            const auto then = stage.deliver;
            stage.deliver = [custom, to, output, then] {
                custom->unpack(to, static_cast<char *>(output));
                if (then) then();
            };
        }

        const ccl_rs_dtype block = CCL_RS_OPAQUE(custom->block_bytes());
        check(ccl_rs_op_create(block, custom_reduction::fold, custom, &custom->op));
        return {from, to, custom->blocks(), block, custom->op};
    }

    const char *name_;
    comm_state &comm_;
    const attribute_values &attr_;
    // The stream's, or its stand-in. The operation has it too, unless the host runs the call all the same.
    std::shared_ptr<native_queue> queue_;
    ccl_rs_queue raw_queue_ = CCL_RS_SYCL_QUEUE(nullptr);
    std::shared_ptr<operation> operation_;
    bool follows_in_group_ = false;
};

} // namespace detail
} // namespace rs
} // namespace ccl
