// The translation of one call to ccl_rs.h.
#pragma once

#include "custom_reduction.hpp"
#include "event.hpp"

#include <algorithm>
#include <numeric>

namespace ccl {
inline namespace rs {
namespace detail {

using counts = std::vector<size_t>;

// A buffer with a part for each rank: packed, or each part at its own address.
struct parts {
    char *packed = nullptr;
    std::vector<void *> apart;
    bool is_packed = true;

    parts(const void *start) : packed(static_cast<char *>(const_cast<void *>(start))) {}
    template <class T> parts(const std::vector<T *> &each) : apart(each.begin(), each.end()), is_packed(false) {}
};

class call {
public:
    call(const char *name, const communicator &comm, const attribute_values &attr, const vector_class<event> &deps)
        : name_(name), comm_(*comm.state()), attr_(attr), operation_(std::make_shared<operation>()) {
        operation_->comm = comm.state();
        operation_->is_collective = std::strcmp(name, "send") != 0 && std::strcmp(name, "recv") != 0;
        try {
            for (const auto &dependency : deps)
                if (runs_before_this_in_group(dependency.state())) follows_in_group_ = true;
                else dependency.wait();
        } catch (const exception &failed) {
            refuse(std::string("a dependency failed: ") + failed.what());
        }
        if (!attr_.match_id.empty()) check(ccl_rs_set_match_id(attr_.match_id.c_str()));
    }

    call(const call &) = delete;

    ~call() {
        if (!attr_.match_id.empty()) ccl_rs_set_match_id(nullptr);
    }

    // It always blocks, as oneCCL's does, and programs leave out the wait.
    event barrier() { return made(ccl_rs_barrier(comm_.handle, nullptr, request(true))); }

    event broadcast(const void *input, void *output, size_t count, datatype dtype, int root) {
        return made(ccl_rs_broadcast(comm_.handle, input, output, count, type(dtype), root, nullptr, request()));
    }

    event send(const void *input, size_t count, datatype dtype, int peer) {
        return made(ccl_rs_send(comm_.handle, input, count, type(dtype), peer, tag(), nullptr, request()));
    }

    event recv(void *output, size_t count, datatype dtype, int peer) {
        if (peer < 0) refuse("peer is " + std::to_string(peer));
        return made(ccl_rs_recv(comm_.handle, output, count, type(dtype), peer, tag(), nullptr, request()));
    }

    event allreduce(const void *input, void *output, size_t count, datatype dtype, reduction rtype) {
        const auto it = reducing(input, 1, output, true, count, dtype, rtype);
        return made(ccl_rs_allreduce(comm_.handle, it.input, it.output, it.count, it.dtype, it.op, nullptr, request()));
    }

    event reduce(const void *input, void *output, size_t count, datatype dtype, reduction rtype, int root) {
        const auto it = reducing(input, 1, output, root == comm_.rank, count, dtype, rtype);
        return made(ccl_rs_reduce(comm_.handle, it.input, it.output, it.count, it.dtype, it.op, root, nullptr, request()));
    }

    event reduce_scatter(const void *input, void *output, size_t count, datatype dtype, reduction rtype) {
        auto it = reducing(input, size(), output, true, count, dtype, rtype);
        // The result goes to the start of the input, as with MPI_IN_PLACE.
        if (rtype != reduction::custom && input == output && comm_.rank > 0) it.input = copy_in(input, counts(size(), count), dtype);
        return made(ccl_rs_reduce_scatter(comm_.handle, it.input, it.output, it.count, it.dtype, it.op, nullptr, request()));
    }

    event allgather(const void *input, const parts &output, size_t count, datatype dtype) {
        if (input && input == output.packed) input = output.packed + rank() * count * width(dtype);
        void *whole = output.is_packed ? output.packed : copy_out(output, counts(size(), count), dtype);
        return made(ccl_rs_allgather(comm_.handle, input, whole, count, type(dtype), nullptr, request()));
    }

    event allgatherv(const void *input, size_t count, const parts &output, const counts &each, datatype dtype) {
        require_each_rank(each.size(), "recv_counts");
        if (count != each[rank()])
            refuse("send_count is " + std::to_string(count) + ", but this rank's entry of recv_counts is " +
                   std::to_string(each[rank()]));
        // Horovod says "in place" with two equal pointers.
        if (input && input == output.packed)
            input = output.packed + std::accumulate(each.begin(), each.begin() + comm_.rank, size_t{0}) * width(dtype);
        void *whole = output.is_packed ? output.packed : copy_out(output, each, dtype);
        return made(ccl_rs_allgatherv(comm_.handle, input, whole, each.data(), type(dtype), nullptr, request()));
    }

    event alltoall(const parts &input, const parts &output, size_t count, datatype dtype) {
        const void *from = input.is_packed ? input.packed : copy_in(input, counts(size(), count), dtype);
        void *to = output.is_packed ? output.packed : copy_out(output, counts(size(), count), dtype);
        return made(ccl_rs_alltoall(comm_.handle, from, to, count, type(dtype), nullptr, request()));
    }

    event alltoallv(const parts &input, const counts &sent, const parts &output, const counts &received, datatype dtype) {
        require_each_rank(sent.size(), "send_counts");
        require_each_rank(received.size(), "recv_counts");
        const void *from = input.is_packed && input.packed != output.packed ? input.packed : copy_in(input, sent, dtype);
        void *to = output.is_packed ? output.packed : copy_out(output, received, dtype);
        return made(ccl_rs_alltoallv(comm_.handle, from, sent.data(), to, received.data(), type(dtype), nullptr, request()));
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

    // A communicator's collectives keep their order, so one that writes the caller's own buffer needs no wait.
    bool runs_before_this_in_group(const operation *other) const {
        return other && other->in_open_group && other->comm == operation_->comm && other->is_collective &&
               operation_->is_collective && !other->staged;
    }

    ccl_rs_request **request(bool blocks = false) {
        return (blocks || attr_.synchronous || comm_.synchronous) && !current_group() ? nullptr : &operation_->request;
    }

    event made(ccl_rs_status status) {
        if (status != CCL_RS_OK || !operation_->request) {
            operation_->end(status);
            if (operation_->failure) std::rethrow_exception(operation_->failure);
        } else if (auto *group = current_group()) {
            operation_->in_open_group = true;
            group->operations.push_back(operation_);
        }
        return event(std::move(operation_));
    }

    [[noreturn]] void refuse(const std::string &reason) const {
        ccl_rs_refuse(comm_.handle, name_, reason.c_str());
        throw invalid_argument("", name_, reason);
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

    char *allocate(std::unique_ptr<char[]> &room, const counts &each, size_t element_bytes) const {
        size_t total = 0, bytes;
        bool fits = true;
        for (size_t count : each) fits &= !__builtin_add_overflow(total, count, &total);
        if (fits && !__builtin_mul_overflow(total, element_bytes, &bytes) && bytes < PTRDIFF_MAX)
            room.reset(new (std::nothrow) char[bytes]());
        if (!room) refuse("there is no memory for a copy of so many elements");
        return room.get();
    }

    // Each part that is not empty, with its bytes.
    std::vector<std::pair<char *, size_t>> spans(const parts &buffer, const counts &each, datatype dtype) const {
        if (!buffer.is_packed) require_each_rank(buffer.apart.size(), "a vector of buffers");
        std::vector<std::pair<char *, size_t>> found;
        char *next = buffer.packed;
        for (size_t at = 0; at < each.size(); at++) {
            if (each[at] == 0) continue;
            if (!buffer.is_packed) next = static_cast<char *>(buffer.apart[at]);
            if (!next) refuse("the buffer for rank " + std::to_string(at) + " is null");
            found.emplace_back(next, each[at] * width(dtype));
            next += found.back().second;
        }
        return found;
    }

    char *copy_in(const parts &input, const counts &each, datatype dtype) {
        char *const copy = allocate(staged().input, each, width(dtype)), *next = copy;
        for (const auto &span : spans(input, each, dtype)) next = std::copy_n(span.first, span.second, next);
        return copy;
    }

    char *copy_out(const parts &output, const counts &each, datatype dtype) {
        char *const copy = allocate(staged().output, each, width(dtype));
        const auto targets = spans(output, each, dtype);
        staged().deliver = [copy, targets] {
            const char *next = copy;
            for (const auto &span : targets) {
                std::memcpy(span.first, next, span.second);
                next += span.second;
            }
        };
        return copy;
    }

    ccl_rs_op operator_of(reduction rtype, datatype dtype) const {
        if (rtype >= reduction::sum && rtype <= reduction::avg) return static_cast<ccl_rs_op>(rtype);
        std::lock_guard<std::mutex> lock(comm_.mutex);
        const auto found = comm_.reductions.find(rtype);
        if (found == comm_.reductions.end() || found->second.second != dtype)
            refuse("this communicator has no reduction " + std::to_string(static_cast<int>(rtype)) + " for that datatype");
        return found->second.first;
    }

    reduced reducing(const void *input, size_t part_count, void *output, bool has_output, size_t count, datatype dtype,
                     reduction rtype) {
        if (rtype != reduction::custom) return {input, output, count, type(dtype), operator_of(rtype, dtype)};
        if (!attr_.reduction_fn.get()) refuse("reduction::custom needs the attribute reduction_fn");
        if (width(dtype) > custom_reduction::most_bytes) refuse("a reduction_fn takes elements of at most 1008 bytes");
        if (count > PTRDIFF_MAX) refuse("count overflows");
        if (count > 0 && (!input || (has_output && !output))) refuse(input ? "recv_buf is null" : "send_buf is null");

        auto &stage = staged();
        auto *custom = new custom_reduction{attr_.reduction_fn.get(), dtype, attr_.match_id, stage.guarded, width(dtype), count, CCL_RS_SUM};
        stage.reduction.reset(custom);
        char *from = allocate(stage.input, counts(part_count, custom->blocks()), custom->block_bytes());
        char *to = from + (part_count > 1 ? rank() * custom->blocks() * custom->block_bytes() : 0);
        custom->pack(static_cast<const char *>(input), part_count, from);
        if (has_output) stage.deliver = [custom, to, output] { custom->unpack(to, static_cast<char *>(output)); };

        const ccl_rs_dtype block = CCL_RS_OPAQUE(custom->block_bytes());
        check(ccl_rs_op_create(block, custom_reduction::fold, custom, &custom->op));
        return {from, to, custom->blocks(), block, custom->op};
    }

    const char *name_;
    comm_state &comm_;
    const attribute_values &attr_;
    std::shared_ptr<operation> operation_;
    bool follows_in_group_ = false;
};

} // namespace detail
} // namespace rs
} // namespace ccl
