// A program on oneCCL's C++ API with kernels of its own, for a SYCL compiler. It is started like program.cpp.

#include "rig.hpp"

#define THROWS(statement, words)                                              \
    try {                                                                     \
        statement;                                                            \
        check(false, #statement " throws", __LINE__);                         \
    } catch (const ccl::exception &thrown) {                                  \
        check(strstr(thrown.what(), words), thrown.what(), __LINE__);         \
    }

const size_t n = 1001;
const auto sum = ccl::reduction::sum;
using Buffer = sycl::buffer<float>;

std::vector<ccl::event> after(ccl::event event) {
    std::vector<ccl::event> events;
    events.push_back(std::move(event));
    return events;
}

// A communicator and its stream, after the first call, which waits for the peers.
struct Job {
    sycl::queue queue;
    ccl::stream stream;
    ccl::communicator comm;

    explicit Job(const std::string &name, sycl::queue given = in_order_queue())
        : queue(given), stream(ccl::create_stream(queue)),
          comm(ccl::create_communicator(size, rank, ccl::create_device(queue.get_device()),
                                        ccl::create_context(queue.get_context()), share_kvs(name))) {
        ccl::allreduce(static_cast<float *>(nullptr), static_cast<float *>(nullptr), 0, sum, comm, stream).wait();
    }
};

sycl::event fill(sycl::queue &queue, float *memory, size_t count, int round, std::vector<sycl::event> earlier = {}) {
    const int of = rank;
    return queue.parallel_for(count, earlier, [=](size_t index) { memory[index] = value(of, index, round); });
}

void fill(sycl::queue &queue, Buffer &buffer, int round) {
    const int of = rank;
    queue.submit([&](sycl::handler &handler) {
        sycl::accessor values(buffer, handler, sycl::write_only);
        handler.parallel_for(buffer.size(), [=](size_t index) { values[index] = value(of, index, round); });
    });
}

Values contents(Buffer &buffer) {
    sycl::host_accessor values(buffer, sycl::read_only);
    return {values.begin(), values.end()};
}

Values totals(size_t count, int round, size_t offset = 0) {
    return generate(count, [&](size_t i) { return total(offset + i, round); });
}

Values values_of(int of, int round, size_t offset = 0) {
    return generate(n, [&](size_t i) { return value(of, offset + i, round); });
}

Values from_each(int round, size_t offset = 0) {
    return generate(n * size, [&](size_t i) { return value(i / n, offset + i % n, round); });
}

// Gives `test` each call, which takes pointers or buffers, and what its output starts with.
template <class Test> void for_each_call(Job &job, const int &round, Test test) {
    const int root = size - 1;
    const std::vector<size_t> each(size, n);
    auto &comm = job.comm;
    auto &on = job.stream;
    auto at_root = [&](Values values) { return rank == root ? values : Values{}; };
    test([&](auto &in, auto &out) { return ccl::allreduce(in, out, n, sum, comm, on); }, totals(n, round));
    test([&](auto &in, auto &out) { return ccl::reduce(in, out, n, sum, root, comm, on); }, at_root(totals(n, round)));
    test([&](auto &in, auto &out) { return ccl::reduce_scatter(in, out, n, sum, comm, on); }, totals(n, round, rank * n));
    test([&](auto &in, auto &out) { return ccl::broadcast(in, out, n, root, comm, on); }, values_of(root, round));
    test([&](auto &in, auto &out) { return ccl::allgather(in, out, n, comm, on); }, from_each(round));
    test([&](auto &in, auto &out) { return ccl::allgatherv(in, n, out, each, comm, on); }, from_each(round));
    test([&](auto &in, auto &out) { return ccl::gather(in, out, n, root, comm, on); }, at_root(from_each(round)));
    test([&](auto &in, auto &out) { return ccl::scatter(in, out, n, root, comm, on); }, values_of(root, round, rank * n));
    test([&](auto &in, auto &out) { return ccl::alltoall(in, out, n, comm, on); }, from_each(round, rank * n));
    test([&](auto &in, auto &out) { return ccl::alltoallv(in, each, out, each, comm, on); }, from_each(round, rank * n));
    auto ring = [&](auto &in, auto &out) {
        ccl::group_start();
        auto received = ccl::recv(out, n, previous, comm, on);
        ccl::send(in, n, next, comm, on);
        ccl::group_end();
        return received;
    };
    test(ring, values_of(previous, round));
}

// The queue is held back during each call and the end of its event, so that either would hang if it blocked.
void usm() {
    Job job("usm");
    int round = 0;
    CHECK(job.stream.get_native() == job.queue && job.comm.get_device().get_native() == job.queue.get_device());
    CHECK(job.comm.get_context() == ccl::create_context(job.queue.get_context()));
    for_each_call(job, round, [&](auto call, const Values &expected) {
        Tensor input(job.queue, n * size, alloc(round % 3)), output(job.queue, n * size, alloc((round + rank) % 3));
        float *in = input.at(), *out = output.at();
        {
            HeldBack held(job.queue, round % 2 ? on_device : host_task);
            fill(job.queue, in, n * size, round);
            CHECK(!call(in, out).test());
            output.start_read();
        }
        check(output.holds(expected), "a call on USM", round++);
    });
}

// Only the buffers order the kernel, the call and the read.
void buffers() {
    Job job("buffers", sycl::queue(in_order_queue().get_device()));
    int round = 0;
    for_each_call(job, round, [&](auto call, Values expected) {
        Buffer input(n * size), output(n * size);
        fill(job.queue, input, round);
        fill(job.queue, output, 50);
        call(input, output);
        for (size_t index = expected.size(); index < n * size; index++) expected.push_back(value(rank, index, 50));
        check(contents(output) == expected, "a call on buffers", round++);
    });

    Buffer both(n * size);
    fill(job.queue, both, 0);
    ccl::allgather(both, both, n, job.comm, job.stream);
    CHECK(contents(both) == generate(n * size, [](size_t i) { return value(i / n, i, 0); }));

    // A sub-buffer has to start at an aligned place.
    const size_t aligned = 1024;
    Buffer whole(aligned * size), own_part(whole, rank * aligned, aligned);
    fill(job.queue, whole, 0);
    ccl::allgather(own_part, whole, aligned, job.comm, job.stream);
    CHECK(contents(whole) == generate(aligned * size, [&](size_t i) { return value(i / aligned, i, 0); }));

    // Without a stream the host makes the copies.
    std::vector<Buffer> apart;
    for (int of = 0; of < size; of++) apart.emplace_back(n);
    std::vector<std::reference_wrapper<Buffer>> each(apart.begin(), apart.end());
    for (int stream : {0, 1}) {
        fill(job.queue, both, stream);
        ccl::allgather(both, each, n, job.comm, stream ? job.stream : ccl::default_stream).wait();
        for (int of = 0; of < size; of++) CHECK(contents(apart[of]) == values_of(of, stream));
    }
}

// These go through copies on the queue, whose memory the second call uses again before the first has run.
void copied_pointers() {
    Job job("copied_pointers");
    Tensor input(job.queue, n * size), first(job.queue, n * size), second(job.queue, n * size);
    const std::vector<size_t> each(size, n);
    std::vector<float *> backwards;
    for (int of = size - 1; of >= 0; of--) backwards.push_back(first.at(of * n));
    {
        HeldBack held(job.queue, on_device);
        fill(job.queue, input.at(), n, 1);
        ccl::allgatherv(input.at(), n, backwards, each, job.comm, job.stream);
        fill(job.queue, second.at(), n * size, 2);
        ccl::alltoallv(second.at(), each, second.at(), each, job.comm, job.stream);
        first.start_read(), second.start_read();
    }
    CHECK(first.holds(generate(n * size, [](size_t i) { return value(size - 1 - i / n, i % n, 1); })));
    CHECK(second.holds(from_each(2, rank * n)));
}

// The input comes from another queue, which is held back, and the result goes to a third by the call's event.
void dependencies() {
    int round = 0;
    for (bool in_order : {true, false}) {
        auto producer = in_order_queue(), consumer = in_order_queue();
        Job job("dependencies" + std::to_string(in_order), in_order ? in_order_queue() : sycl::queue(producer.get_device()));
        for (auto obstacle : {on_device, host_task}) {
            Tensor tensor(consumer, n);
            float *result = sycl::malloc_host<float>(n, consumer);
            ccl::event call;
            {
                HeldBack held(producer, obstacle);
                auto filled = fill(producer, tensor.at(), n, ++round);
                call = ccl::allreduce(tensor.at(), tensor.at(), n, sum, job.comm, job.stream, {}, after(ccl::create_event(filled)));
                consumer.copy(tensor.at(), result, n, call.get_native());
                CHECK(!call.test());
            }
            job.queue.wait();
            CHECK(call.get_native().get_info<sycl::info::event::command_execution_status>() == sycl::info::event_command_status::complete);
            consumer.wait();
            check(Values(result, result + n) == totals(n, round), "a dependency", round);
            call.wait();
            CHECK(call.test());
            sycl::free(result, consumer);
        }
    }
}

// On an out-of-order queue, the call also follows earlier work that it does not name, and later work follows it.
void unnamed_work() {
    Job job("unnamed_work", sycl::queue(in_order_queue().get_device()));
    Tensor tensor(job.queue, n);
    {
        HeldBack held(job.queue, on_device);
        tensor.write_round(1, {held.ended});
        ccl::allreduce(tensor.at(), tensor.at(), n, sum, job.comm, job.stream, {}, after(ccl::event()));
        tensor.start_read();
    }
    CHECK(tensor.holds(totals(n, 1)));
}

// Rank 0 makes its call on the host only after the others have queued the call that depends on it.
void dependency_on_the_host() {
    Job job("dependency_on_the_host");
    auto on_host = job.comm.split(0, rank), signals = job.comm.split(0, rank);
    float *number = sycl::malloc_host<float>(1, job.queue);
    *number = rank + 5;
    if (rank == 0) ccl::barrier(signals);
    auto received = after(ccl::broadcast(number, 1, 0, on_host));
    auto summed = ccl::allreduce(number, number, 1, sum, job.comm, job.stream, {}, received);
    if (rank > 0) ccl::barrier(signals);
    summed.wait();
    CHECK(*number == 5 * size);
    sycl::free(number, job.queue);
}

void reductions() {
    Job job("reductions");
    Tensor tensor(job.queue, n), factor(job.queue, 1);
    ccl::reduction scaled;
    ccl::reduction_create_pre_mul_sum(&scaled, factor.at(), ccl::datatype::float32, ccl::scalar_residence_type::scalar_device, job.comm);
    {
        HeldBack held(job.queue, on_device);
        tensor.write_round(0), factor.write({2});
        ccl::allreduce(tensor.at(), tensor.at(), n, scaled, job.comm, job.stream);
        ccl::reduction_destroy(scaled, job.comm);
        tensor.start_read();
    }
    CHECK(tensor.holds(generate(n, [](size_t i) { return 2 * total(i, 0); })));

    ccl::reduction_fn add = [](const void *in, size_t count, void *inout, size_t *, ccl::datatype, const ccl::fn_context *) {
        for (size_t i = 0; i < count; i++) static_cast<float *>(inout)[i] += static_cast<const float *>(in)[i];
    };
    auto attr = ccl::create_operation_attr<ccl::allreduce_attr>(ccl::attr_val<ccl::allreduce_attr_id::reduction_fn>(add));
    fill(job.queue, tensor.at(), n, 1);
    ccl::allreduce(tensor.at(), tensor.at(), n, ccl::reduction::custom, job.comm, job.stream, attr);
    tensor.start_read();
    CHECK(tensor.holds(totals(n, 1)));
}

// The event and the communicator are gone long before the queue gets to the call.
void short_lives() {
    auto job = std::make_unique<Job>("short_lives");
    auto queue = job->queue;
    Tensor tensor(queue, n);
    auto held = std::make_unique<HeldBack>(queue, on_device);
    tensor.write_round(0);
    ccl::allreduce(tensor.at(), tensor.at(), n, sum, job->comm, job->stream);
    tensor.start_read();
    // Longer than a communicator that is merely dropped waits.
    std::thread late([&] { usleep(2200000), held.reset(); });
    job.reset();
    late.join();
    CHECK(tensor.holds(totals(n, 0)));
}

// A kernel writes into the next rank's buffer, in a context of the program's own.
void windows() {
    const auto device = in_order_queue().get_device();
    Job job("windows", sycl::queue(sycl::context(device), device, sycl::property::queue::in_order{}));
    void *memory, *registration, *theirs, *ours;
    ccl::mem_alloc(job.stream, 2 * n * sizeof(float), &memory);
    ccl::comm_register(job.comm, memory, n, &registration);
    auto window = ccl::comm_window_register_v2(job.comm, memory, 2 * n * sizeof(float), CCL_WIN_COLL_SYMMETRIC);
    ccl::get_local_device_pointer(window, n * sizeof(float), &ours);
    ccl::get_peer_device_pointer(window, n * sizeof(float), next, &theirs);
    CHECK(ours == static_cast<float *>(memory) + n && !theirs == (job.queue.get_backend() == sycl::backend::opencl));
    if (theirs) {
        fill(job.queue, static_cast<float *>(theirs), n, 3);
        ccl::barrier(job.comm, job.stream);
        Values written(n);
        job.queue.memcpy(written.data(), ours, n * sizeof(float)).wait();
        CHECK(written == values_of(previous, 3));
    }
    ccl::comm_window_deregister(job.comm, window);
    ccl::comm_deregister(job.comm, registration);
    job.comm.finalize();
    ccl::mem_free(job.stream, memory);
}

// On OpenCL the call throws, which stops a program that does not look at errors.
void graph() {
    Job job("graph");
    Tensor input(job.queue, n), output(job.queue, n * size);
    std::vector<float *> apart;
    for (int of = 0; of < size; of++) apart.push_back(output.at(of * n));
    sycl::ext::oneapi::experimental::command_graph graph(job.queue);
    graph.begin_recording(job.queue);
    if (job.queue.get_backend() == sycl::backend::opencl) {
        THROWS(ccl::allreduce(input.at(), input.at(), n, sum, job.comm, job.stream), "recording a SYCL graph")
        return graph.end_recording();
    }
    auto summed = ccl::allreduce(input.at(), input.at(), n, sum, job.comm, job.stream);
    ccl::allgather(input.at(), apart, n, job.comm, job.stream, {}, after(std::move(summed)));
    graph.end_recording();
    auto executable = graph.finalize();
    for (int round = 0; round < 3; round++) {
        fill(job.queue, input.at(), n, round);
        job.queue.ext_oneapi_graph(executable);
        output.start_read();
        check(output.holds(generate(n * size, [&](size_t i) { return total(i % n, round); })), "a replay", round);
    }
}

void failures() {
    Job job("failures");
    Tensor tensor(job.queue, 2 * n);
    Buffer one(n), other(n);
    Values ordinary(n);
    THROWS(ccl::allreduce(one, other, n + 1, sum, job.comm, job.stream), "1001 elements is too short")
    THROWS(ccl::allreduce(tensor.at(), tensor.at(), n, sum, job.comm), "needs a stream")
    THROWS(ccl::allreduce(ordinary.data(), ordinary.data(), n, sum, job.comm, job.stream), "is not device, shared or pinned")

    ccl::group_start();
    auto first = ccl::allreduce(one, other, n, sum, job.comm, job.stream);
    THROWS(first.wait(), "before its group has ended")
    THROWS(ccl::allreduce(other, one, n, sum, job.comm, job.stream), "earlier call of its open group")
    THROWS(ccl::group_end(), "earlier call of its open group")
    THROWS(first.wait(), "earlier call of its open group")

    // Throwing the error lets the queue go on.
    THROWS(ccl::allreduce(tensor.at(), tensor.at(), rank == 1 ? n + 2 : n, sum, job.comm, job.stream).wait(), "rank 1")
    THROWS(ccl::barrier(job.comm, job.stream), "rank 1")
    job.queue.wait();
}

int main(int argc, char **argv) {
    return play(argc, argv,
                {{"usm", usm}, {"buffers", buffers}, {"copied_pointers", copied_pointers}, {"dependencies", dependencies},
                 {"dependency_on_the_host", dependency_on_the_host}, {"unnamed_work", unnamed_work}, {"reductions", reductions},
                 {"short_lives", short_lives}, {"windows", windows}, {"graph", graph}, {"failures", failures}});
}
