// oneapi/ccl.hpp, where it goes beyond what same_results.cpp can compare with Intel's library.
#include <oneapi/ccl.hpp>
#define LAST_ERROR ccl_rs_last_error()
#include "check.h"
#include "hurried_clock.h"

#include <atomic>

#define THROWS(statement, words)                                   \
    try {                                                          \
        statement;                                                 \
        fail(#statement " did not throw", __LINE__);               \
    } catch (const ccl::exception &thrown) {                       \
        if (!strstr(thrown.what(), words)) fail(thrown.what(), __LINE__); \
    }

namespace {

const size_t N = 1001;
const auto sum = ccl::reduction::sum;
using ints = std::vector<int>;

// Destroyed after main, as DeepSpeed's are.
std::vector<ccl::communicator> comms;

ccl::shared_ptr_class<ccl::kvs> fork_with_store() {
    fork_ranks(3);
    auto address = rank == 0 ? ccl::create_main_kvs()->get_address() : ccl::kvs::address_type();
    share(address.data(), address.size());
    return ccl::create_kvs(address);
}

ccl::communicator &join() {
    const auto store = fork_with_store();
    comms.push_back(ccl::create_communicator(size, rank, ccl::create_device(), ccl::create_context(), store));
    return comms.back();
}

ints values(size_t count) {
    ints made(count);
    for (size_t i = 0; i < count; i++) made[i] = value(rank, i);
    return made;
}

// Written for oneCCL: it keeps C strings.
class own_kvs : public ccl::kvs_interface {
    struct line {
        char key[64], text[1024];
        std::atomic<bool> ready;
    } *lines = static_cast<line *>(shared_memory(2 * sizeof(line)));
    int written = 0;

    ccl::vector_class<char> get(const ccl::string_class &key) override {
        for (line *at = lines; at < lines + 2; at++)
            if (at->ready && key == at->key) return {at->text, at->text + strlen(at->text)};
        return {};
    }

    void set(const ccl::string_class &key, const ccl::vector_class<char> &data) override {
        if (written == 2) throw std::runtime_error("the store is full");
        strcpy(lines[written].key, key.c_str());
        strcpy(lines[written].text, data.data());
        lines[written++].ready = true;
    }
};

void stores() {
    auto own = std::make_shared<own_kvs>();
    auto built_in = fork_with_store();
    for (int meeting = 0; meeting < 2; meeting++) ccl::barrier(ccl::create_communicator(size, rank, own)).wait();
    if (rank == 0) THROWS(ccl::create_communicator(2, 0, own), "the store is full")

    // The tests run in a network namespace of their own.
    auto attr = ccl::create_kvs_attr(ccl::attr_val<ccl::kvs_attr_id::ip_port>("127.0.0.1_29500"));
    auto comm = ccl::create_communicator(size, rank, ccl::create_main_kvs(attr));

    const ccl::vector_class<char> large(100000, static_cast<char>('a' + rank));
    built_in->set(std::to_string(rank), large);
    ccl::barrier(comm).wait();
    CHECK(built_in->get("2") == ccl::vector_class<char>(100000, 'c') && built_in->get("absent").empty());
    ccl::barrier(comm).wait();
}

void buffers_apart_and_in_place() {
    auto &comm = join();
    auto in = values(3 * N);
    std::vector<ints> parts(3, ints(N));
    std::vector<int *> from{&in[0], &in[N], &in[2 * N]}, to{parts[0].data(), parts[1].data(), parts[2].data()};
    const std::vector<size_t> equal(3, N);
    const auto expect = [&](size_t first) {
        for (int peer = 0; peer < 3; peer++)
            for (size_t i = 0; i < N; i++) CHECK(parts[peer][i] == value(peer, first + i)), parts[peer][i] = 0;
    };
    ccl::allgather(in.data(), to, N, comm).wait();
    expect(0);
    ccl::alltoall(from, to, N, comm); // Its event is dropped.
    expect(rank * N);
    ccl::group_start();
    auto grouped = ccl::alltoallv(from, equal, to, equal, comm);
    THROWS(grouped.wait(), "before its group has ended")
    CHECK(!grouped.test());
    ccl::group_end();
    expect(rank * N);

    ccl::alltoallv(in.data(), equal, in.data(), equal, comm).wait();
    for (size_t i = 0; i < 3 * N; i++) CHECK(in[i] == value(i / N, rank * N + i % N));

    // As Horovod does with its fusion buffer.
    in = values(3 * N);
    ccl::allgatherv(in.data(), N, in.data(), equal, ccl::datatype::int32, comm, ccl::create_stream()).wait();
    for (size_t i = 0; i < 3 * N; i++) CHECK(in[i] == value(i / N, i));

    in = values(3 * N);
    ccl::reduce_scatter(in.data(), in.data(), N, sum, comm).wait();
    for (size_t i = 0; i < N; i++) CHECK(in[i] == sum_of_values(rank * N + i));
}

// Adds an element's index too, so that a wrong offset shows.
void add_with_index(const void *in, size_t count, void *inout, size_t *, ccl::datatype, const ccl::fn_context *piece) {
    if (piece->match_id == std::string("throw")) throw std::runtime_error("my function gave up");
    for (size_t i = 0; i < count; i++)
        static_cast<int *>(inout)[i] += static_cast<const int *>(in)[i] + piece->offset / sizeof(int) + i;
}

void reductions() {
    auto &comm = join();
    auto in = values(3 * N);
    ints out(N + 1, -1);
    const auto custom = ccl::reduction::custom;
    auto scatter = ccl::create_operation_attr<ccl::reduce_scatter_attr>(
        ccl::attr_val<ccl::reduce_scatter_attr_id::reduction_fn>(add_with_index),
        ccl::attr_val<ccl::operation_attr_id::synchronous>(true));
    auto done = ccl::reduce_scatter(in.data(), out.data(), N, custom, comm, scatter);
    for (size_t i = 0, at = rank * N; i < N; i++, at++) CHECK(out[i] == sum_of_values(at) + 2 * int(at));

    auto rooted = ccl::create_operation_attr<ccl::reduce_attr>();
    rooted.set<ccl::reduce_attr_id::reduction_fn>(add_with_index);
    for (size_t count : {size_t{0}, size_t{1}, size_t{252}, size_t{253}, N}) {
        ccl::reduce(in.data(), rank == 1 ? out.data() : nullptr, count, custom, 1, comm, rooted).wait();
        for (size_t i = 0; rank == 1 && i < count; i++) CHECK(out[i] == sum_of_values(i) + 2 * int(i));
    }
    CHECK(out[N] == -1);

    ccl::reduction scaled;
    ccl::float16 half(0x3800), one(0x3C00);
    ccl::reduction_create_pre_mul_sum(&scaled, &half, ccl::datatype::float16,
                                      ccl::scalar_residence_type::scalar_host_immediate, comm);
    ccl::allreduce(&one, &one, 1, scaled, comm).wait();
    CHECK(one == ccl::float16(0x3E00));
    ccl::reduction_destroy(scaled, comm);
    THROWS(ccl::allreduce(&one, &one, 1, scaled, comm), "has no reduction")

    auto alone = ccl::split_communicator(comm, 0, 0);
    ccl::barrier(comm).wait();
    auto throwing = ccl::create_operation_attr<ccl::allreduce_attr>();
    throwing.set<ccl::allreduce_attr_id::reduction_fn>(add_with_index);
    throwing.set<ccl::operation_attr_id::match_id>("throw");
    THROWS(ccl::allreduce(in.data(), out.data(), N, custom, alone, throwing).wait(), "custom operator")
}

void dependencies() {
    auto &comm = join();
    int token = rank == 0 ? 42 : 0;
    std::vector<ccl::event> deps;
    if (rank > 0) deps.push_back(ccl::recv(&token, 1, rank - 1, comm));
    if (rank < 2) deps.push_back(ccl::send(&token, 1, rank + 1, comm, ccl::default_pt2pt_attr, deps));
    ccl::allreduce(&token, &token, 1, sum, comm, ccl::default_stream, ccl::default_allreduce_attr, deps).wait();
    CHECK(token == 126 && deps[0].test() && ccl::event().test());

    // Programs written for oneCCL leave these waits out.
    if (rank == 1) usleep(50000);
    ccl::allreduce(&token, &token, 1, sum, comm);
    CHECK(token == 378);
    if (rank == 1) usleep(50000);
    CHECK(ccl::barrier(comm).test());
}

void dependencies_in_a_group() {
    auto &comm = join();
    int token = 1;
    std::vector<ccl::event> deps;
    ccl::group_start();
    deps.push_back(ccl::allreduce(&token, &token, 1, sum, comm));
    ccl::allreduce(&token, &token, 1, sum, comm, ccl::default_allreduce_attr, deps);
    ccl::group_end();
    CHECK(token == 9);

    ccl::group_start();
    deps[0] = ccl::recv(&token, 1, (rank + 2) % 3, comm);
    THROWS(ccl::send(&token, 1, (rank + 1) % 3, comm, ccl::default_pt2pt_attr, deps), "before its group has ended")
    THROWS(ccl::group_end(), "before its group has ended")
    THROWS(deps[0].wait(), "before its group has ended")
    ccl::barrier(comm).wait();
}

ccl::allreduce_attr named(const char *id) {
    return ccl::create_operation_attr<ccl::allreduce_attr>(ccl::attr_val<ccl::operation_attr_id::match_id>(id));
}

void match_ids() {
    auto &comm = join();
    int numbers[] = {1, 100};
    ccl::allreduce(numbers, numbers, 1, sum, comm, named("a")).wait();
    CHECK(numbers[0] == 3);
    auto other = comm.split(0, 0);
    ccl::barrier(comm).wait();
    const int first = rank == 0 ? 0 : 1;
    try {
        ccl::allreduce(numbers + first, numbers + first, 1, sum, other, named(first ? "b" : "a")).wait();
        fail("calls with different ids were paired", __LINE__);
    } catch (const ccl::exception &thrown) {
        CHECK(strstr(thrown.what(), "match_id is \"a\" on rank 0 but \"b\" on rank"));
    }
    CHECK(numbers[0] == 3 && numbers[1] == 100);
}

// These two are run with their variables set.
void unordered_coll() {
    THROWS(ccl::create_communicator(1, 0, ccl::create_main_kvs()), "CCL_UNORDERED_COLL")
    THROWS(ccl::preview::create_communicator(), "CCL_UNORDERED_COLL")
}

void op_sync() {
    auto &comm = join();
    int token = 1;
    if (rank == 1) usleep(50000);
    auto never_waited_for = ccl::allreduce(&token, &token, 1, sum, comm);
    CHECK(token == 3);
}

void bad_input() {
    auto &comm = join();
    THROWS(ccl::create_communicator(1, 0, nullptr), "kvs is null")
    THROWS(ccl::create_communicator(1, 0, ccl::create_kvs({})), "not a unique id")
    THROWS(ccl::group_end(), "unbalanced")
    int number = 1, others[3];
    const auto gone = ccl::register_datatype(ccl::create_datatype_attr());
    ccl::deregister_datatype(gone);
    THROWS(ccl::deregister_datatype(gone), "not registered")
    THROWS(ccl::broadcast(&number, 1, gone, 0, comm), "not registered")
    THROWS(ccl::broadcast(&number, 1, 3, comm), "root is 3")
    THROWS(ccl::recv(&number, 1, -1, comm), "peer is -1")
    THROWS(ccl::allreduce<int>(nullptr, &number, 1, sum, comm), "input is null")
    THROWS(ccl::allreduce(&number, &number, 1, ccl::reduction::custom, comm), "reduction_fn")
    THROWS(ccl::allgatherv(&number, 1, others, {1, 1}, comm), "has 2 entries")
    THROWS(ccl::allgatherv(&number, 2, others, {1, 1, 1}, comm), "send_count is 2")
    THROWS(ccl::allgather(&number, std::vector<int *>(3), 1, comm), "is null")
    THROWS(ccl::allgather(&number, std::vector<int *>(3), SIZE_MAX, comm), "no memory")

    auto moved = comm.split(0, -rank);
    CHECK(moved.rank() == 2 - rank);
    auto other = std::move(moved);
    THROWS(moved.rank(), "moved from")
    ccl::barrier(comm).wait();
    THROWS(ccl::allreduce(&number, &number, 1, rank ? sum : ccl::reduction::max, other).wait(), "max")
}

void names_of_2022() {
    auto &comm = join();
    const int root = 1;
    ints mine = values(N), all(N * size);
    ccl::gather(mine.data(), rank == root ? all.data() : nullptr, N, root, comm).wait();
    for (size_t i = 0; rank == root && i < all.size(); i++) CHECK(all[i] == value(i / N, i % N));
    ccl::scatter(all.data(), all.data(), N, root, comm).wait();
    CHECK(std::equal(mine.begin(), mine.end(), all.begin()));

    void *memory, *registration, *theirs;
    ccl::mem_alloc(ccl::default_stream, sizeof rank, &memory);
    std::memcpy(memory, &rank, sizeof rank);
    ccl::comm_register(comm, memory, sizeof rank, &registration);
    auto owned = ccl::comm_window_register(comm, memory, sizeof rank, CCL_WIN_DEFAULT);
    auto window = ccl::comm_window_register_v2(comm, memory, sizeof rank, CCL_WIN_COLL_SYMMETRIC);
    ccl::get_lsa_device_pointer(window, 0, 2, &theirs);
    CHECK(*static_cast<int *>(theirs) == 2);
    ccl::comm_window_deregister(comm, window);
    CHECK(window == nullptr);
    ccl::comm_deregister(comm, registration);
    THROWS(ccl::comm_deregister(comm, registration), "not registered")
    ccl::mem_free(ccl::default_stream, memory);

    float factor = 0.5f;
    ccl::reduction scaled;
    ccl::reduction_create_pre_mul_sum(&scaled, &factor, ccl::datatype::bfloat16, ccl::scalar_residence_type::scalar_host_immediate, comm);
    ccl::reduction_create_pre_mul_sum(&scaled, &factor, ccl::datatype::float32, ccl::scalar_residence_type::scalar_device, comm);
    THROWS(ccl::allreduce(&factor, &factor, 1, scaled, comm), "needs a queue")

    comm.set_wire("int8");
    THROWS(comm.set_wire("int3"), "int3")

    comm.finalize();
    comm.finalize();
    THROWS(ccl::barrier(comm), "communicator is null")
}

void late_rank() {
    auto &comm = join();
    if (rank == 0) return (void)finish();
    // A synchronous call stays on this thread.
    const auto attr = ccl::create_operation_attr<ccl::broadcast_attr>(ccl::attr_val<ccl::operation_attr_id::synchronous>(true));
    int number;
    hurried = 1;
    THROWS(ccl::broadcast(&number, 1, 0, comm, attr), "rank 0")
}

} // namespace

int main(int argc, char **argv) {
    SCENARIO(stores);
    SCENARIO(buffers_apart_and_in_place);
    SCENARIO(reductions);
    SCENARIO(dependencies);
    SCENARIO(dependencies_in_a_group);
    SCENARIO(match_ids);
    SCENARIO(unordered_coll);
    SCENARIO(op_sync);
    SCENARIO(bad_input);
    SCENARIO(names_of_2022);
    SCENARIO(late_rank);
    return 2;
}
