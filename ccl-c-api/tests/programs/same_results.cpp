// Written for oneCCL alone, to be run on Intel's library and on ours: under an MPI launcher, as 2 ranks.
// Each writes digests of its results to the given path plus its rank.
// It is built with -DC_API for the C API, else for the C++ API.
#include <mpi.h>

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>

#ifdef C_API
#include <oneapi/ccl.h>
#else
#include <oneapi/ccl.hpp>
#endif

namespace {

int rank, size;
std::ofstream results;

// Small whole numbers, so that the order of a sum makes no difference.
template <class T> std::vector<T> values(size_t count) {
    std::vector<T> made(count);
    for (size_t i = 0; i < count; i++) made[i] = static_cast<T>(1 + (i * 7 + i / 5 + rank * 3) % 4);
    return made;
}

// Records the buffer, and poisons it for the next call.
template <class T> void record(const std::string &call, std::vector<T> &buffer) {
    uint64_t digest = 0;
    auto *bytes = reinterpret_cast<unsigned char *>(buffer.data());
    for (size_t i = 0; i < buffer.size() * sizeof(T); i++) digest = digest * 1000003 + bytes[i], bytes[i] = 0x5A;
    results << call << ", " << buffer.size() << " of " << sizeof(T) << " bytes: " << digest << std::endl;
}

#ifdef C_API

void check(onecclResult_t result) {
    if (result != onecclSuccess) std::exit(1);
}

template <class T> void calls(onecclDataType_t type, size_t n, onecclComm_t comm) {
    auto in = values<T>(size * n);
    std::vector<T> out(size * n + 1);
    const auto ran = [&](const char *call, onecclResult_t result) { check(result), record(call, out); };
    for (auto op : {onecclSum, onecclProd, onecclMax, onecclMin})
        ran("allreduce", onecclAllReduce(in.data(), out.data(), n, type, op, comm, nullptr));
    check(onecclReduce(in.data(), out.data(), n, type, onecclMax, 1, comm, nullptr));
    if (rank != 1) out.assign(out.size(), 0);
    record("reduce", out);
    ran("reduce_scatter", onecclReduceScatter(in.data(), out.data(), n, type, onecclSum, comm, nullptr));
    ran("broadcast", onecclBroadcast(in.data(), out.data(), n, type, 1, comm, nullptr));
    ran("allgather", onecclAllGather(in.data(), out.data(), n, type, comm, nullptr));
    ran("alltoall", onecclAllToAll(in.data(), out.data(), n, type, comm, nullptr));
    ran("send", rank ? onecclRecv(out.data(), n, type, 0, comm, nullptr) : onecclSend(in.data(), n, type, 1, comm, nullptr));
    check(onecclAllGather(in.data() + rank * n, in.data(), n, type, comm, nullptr));
    check(onecclAllReduce(in.data(), in.data(), n, type, onecclSum, comm, nullptr));
    record("in place", in);
}

void run() {
    onecclUniqueId id;
    onecclComm_t comm;
    onecclConfig_t config = ONECCL_CONFIG_INITIALIZER;
    if (rank == 0) check(onecclGetUniqueId(&id));
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    check(onecclCommInitRankConfig(&comm, size, id, rank, &config));
    for (size_t n : {1, 1001}) {
        calls<int8_t>(onecclInt8, n, comm), calls<uint8_t>(onecclUint8, n, comm);
        calls<int32_t>(onecclInt32, n, comm), calls<uint32_t>(onecclUint32, n, comm);
        calls<int64_t>(onecclInt64, n, comm), calls<uint64_t>(onecclUint64, n, comm);
        calls<float>(onecclFloat32, n, comm), calls<double>(onecclFloat64, n, comm);
    }
    std::vector<int> facts(5);
    check(onecclCommCount(comm, &facts[0]));
    check(onecclCommUserRank(comm, &facts[1]));
    check(onecclExtractVersionComponents(20211702, &facts[2], &facts[3], &facts[4]));
    record("facts", facts);
    check(onecclCommDestroy(comm));
}

#else

template <class T> void calls(size_t n, const ccl::communicator &comm) {
    auto in = values<T>(size * (n + 2));
    std::vector<T> out(in.size());
    const auto ran = [&](const char *call, ccl::event done) { done.wait(), record(call, out); };
    const ccl::datatype type = ccl::native_type_info<T>::dtype;
    using ccl::reduction;
    for (auto op : {reduction::sum, reduction::prod, reduction::min, reduction::max})
        ran("allreduce", ccl::allreduce(in.data(), out.data(), n, op, comm));
    ran("untyped", ccl::allreduce(in.data(), out.data(), n, type, reduction::sum, comm));
    ccl::reduce(in.data(), out.data(), n, reduction::max, 1, comm).wait();
    if (rank != 1) out.assign(out.size(), 0);
    record("reduce", out);
    ran("reduce_scatter", ccl::reduce_scatter(in.data(), out.data(), n, reduction::sum, comm));
    ran("broadcast", ccl::broadcast(in.data(), out.data(), n, 1, comm));
    ran("allgather", ccl::allgather(in.data(), out.data(), n, comm));
    ran("alltoall", ccl::alltoall(in.data(), out.data(), n, type, comm));
    const std::vector<size_t> by_rank{n, n + 1}, mine(2, n + rank);
    ran("allgatherv", ccl::allgatherv(in.data(), n + rank, out.data(), by_rank, comm));
    ran("alltoallv", ccl::alltoallv(in.data(), by_rank, out.data(), mine, comm));
    std::vector<T *> reversed{out.data() + n + 2, out.data()};
    ran("allgatherv apart", ccl::allgatherv(in.data(), n + rank, reversed, by_rank, comm));
    ran("send", rank ? ccl::recv(out.data(), n, 0, comm) : ccl::send(in.data(), n, 1, comm));
    ccl::broadcast(in.data(), n, type, 0, comm).wait();
    record("in place", in);
}

struct Peak {
    float height;
    int32_t owner, index;
};

void highest(const void *in, size_t count, void *inout, size_t *, ccl::datatype, const ccl::fn_context *) {
    auto *next = static_cast<const Peak *>(in);
    auto *best = static_cast<Peak *>(inout);
    for (size_t i = 0; i < count; i++)
        if (next[i].height > best[i].height) best[i] = next[i];
}

void custom_type_and_reduction(const ccl::communicator &comm) {
    const auto type = ccl::register_datatype(
        ccl::create_datatype_attr(ccl::attr_val<ccl::datatype_attr_id::size>(sizeof(Peak))));
    std::vector<Peak> peaks;
    for (float height : values<float>(1001)) peaks.push_back({height, rank, static_cast<int32_t>(peaks.size())});
    auto attr = ccl::create_operation_attr<ccl::allreduce_attr>();
    attr.set<ccl::allreduce_attr_id::reduction_fn>(static_cast<ccl::reduction_fn>(highest));
    ccl::allreduce(peaks.data(), peaks.data(), peaks.size(), type, ccl::reduction::custom, comm, attr).wait();
    record("custom, size " + std::to_string(ccl::get_datatype_size(type)), peaks);
    ccl::deregister_datatype(type);
}

void run() {
    ccl::shared_ptr_class<ccl::kvs> kvs;
    ccl::kvs::address_type address;
    if (rank == 0) kvs = ccl::create_main_kvs(), address = kvs->get_address();
    MPI_Bcast(address.data(), address.size(), MPI_BYTE, 0, MPI_COMM_WORLD);
    if (rank != 0) kvs = ccl::create_kvs(address);
    auto comm = ccl::create_communicator(size, rank, kvs);
    for (size_t n : {1, 1001}) {
        calls<int8_t>(n, comm), calls<uint8_t>(n, comm), calls<int16_t>(n, comm), calls<uint16_t>(n, comm);
        calls<int32_t>(n, comm), calls<uint32_t>(n, comm), calls<int64_t>(n, comm), calls<uint64_t>(n, comm);
        calls<float>(n, comm), calls<double>(n, comm);
    }
    custom_type_and_reduction(comm);

    auto attr = ccl::create_operation_attr<ccl::allreduce_attr>();
    attr.set<ccl::operation_attr_id::match_id>(ccl::string_class(std::string("bucket")));
    attr.set<ccl::operation_attr_id::to_cache>(true);
    attr.set<ccl::operation_attr_id::priority>(size_t{3});
    auto bucket = values<float>(100);
    auto done = ccl::allreduce(bucket.data(), bucket.data(), bucket.size(), ccl::reduction::sum, comm, attr);
    while (!done.test()) {}
    record(attr.get<ccl::operation_attr_id::match_id>(), bucket);

    if (rank == 0) kvs->set("greeting", {'h', 'i', '\0'});
    ccl::barrier(comm).wait();
    results << kvs->get("greeting").data() << std::endl;

    auto whole = ccl::split_communicator(comm, 0, rank);
    std::vector<int> facts{comm.rank(), comm.size(), whole.rank(), whole.size()};
    record("facts", facts);
    ccl::barrier(comm).wait();
}

#endif

} // namespace

int main(int, char **argv) {
#ifndef C_API
    ccl::init();
#endif
    int provided;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    results.open(argv[1] + std::to_string(rank));
    run();
    results << "done" << std::endl;
    std::atexit([] { MPI_Finalize(); });
}
