// Intel's oneCCL through its C++ API, the only one in which it can cache a schedule.
#include "library.h"

#include <mpi.h>
#include <oneapi/ccl.hpp>
#include <optional>
#include <string>

namespace {

std::optional<ccl::communicator> world;

// A cached schedule belongs to one count. Building the attribute anew for each call would cost oneCCL time.
template <class Attribute> const Attribute &cached(size_t count) {
    static std::optional<Attribute> attribute;
    static size_t cached_count;
    if (!attribute || count != cached_count) {
        attribute = ccl::create_operation_attr<Attribute>();
        attribute->template set<ccl::operation_attr_id::to_cache>(true);
        attribute->template set<ccl::operation_attr_id::match_id>(ccl::string_class(std::to_string(count)));
        cached_count = count;
    }
    return *attribute;
}

} // namespace

void library_start(int rank, int ranks, void *) {
    ccl::init();
    MPI_Init(nullptr, nullptr);
    ccl::shared_ptr_class<ccl::kvs> store;
    ccl::kvs::address_type address;
    if (rank == 0) {
        store = ccl::create_main_kvs();
        address = store->get_address();
    }
    MPI_Bcast(address.data(), address.size(), MPI_BYTE, 0, MPI_COMM_WORLD);
    if (rank != 0) store = ccl::create_kvs(address);
    world = ccl::create_communicator(ranks, rank, store);
}

void library_stop() {
    world.reset();
    MPI_Finalize();
}

bool library_communicates() { return true; }
void library_barrier() { ccl::barrier(*world).wait(); }

void library_allreduce(float *input, float *output, size_t count) {
    ccl::allreduce(input, output, count, ccl::reduction::sum, *world, cached<ccl::allreduce_attr>(count)).wait();
}

void library_reduce_scatter(float *input, float *output, size_t count) {
    const auto &attribute = cached<ccl::reduce_scatter_attr>(count);
    ccl::reduce_scatter(input, output, count, ccl::reduction::sum, *world, attribute).wait();
}

void library_allgather(float *input, float *output, size_t count) {
    ccl::allgather(input, output, count, *world, cached<ccl::allgather_attr>(count)).wait();
}

void library_alltoall(float *input, float *output, size_t count) {
    ccl::alltoall(input, output, count, *world, cached<ccl::alltoall_attr>(count)).wait();
}

void library_broadcast(float *buffer, size_t count) {
    ccl::broadcast(buffer, count, 0, *world, cached<ccl::broadcast_attr>(count)).wait();
}
