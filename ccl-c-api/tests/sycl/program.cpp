// A oneCCL program on SYCL queues, in plain host code: `program FOLDER SCENARIO...`, with RANK and WORLD_SIZE set.
// The ranks pass unique ids through files in FOLDER.

#include "rig.hpp"
#include "xccl.hpp"

struct Case {
    const char *name;
    std::function<onecclResult_t(float *input, float *output)> call;
    Values expected;
};

std::vector<Case> cases(onecclComm_t comm, sycl::queue *queue, size_t n, int round) {
    const int root = size - 1;
    const auto f32 = onecclFloat32;
    auto from = [&](int of, size_t offset) { return generate(n, [&](size_t i) { return value(of, offset + i, round); }); };
    auto sums = [&](size_t offset) { return generate(n, [&](size_t i) { return total(offset + i, round); }); };
    auto parts = [&](size_t offset) {
        return generate(n * size, [&](size_t i) { return value(i / n, offset + i % n, round); });
    };
    // In the uneven exchange, each rank gets as many elements from everyone as its own number.
    std::vector<size_t> send_counts, receive_counts(size, rank);
    for (int peer = 0; peer < size; peer++) send_counts.push_back(peer);
    auto uneven = generate(rank * size, [&](size_t i) { return value(i / rank, rank * (rank - 1) / 2 + i % rank, round); });
    return {
        {"allreduce", [=](auto in, auto out) { return onecclAllReduce(in, out, n, f32, onecclSum, comm, queue); }, sums(0)},
        {"reduce", [=](auto in, auto out) { return onecclReduce(in, out, n, f32, onecclMax, root, comm, queue); },
         rank == root ? from(size - 1, 0) : Values{}},
        {"broadcast", [=](auto in, auto out) { return onecclBroadcast(in, out, n, f32, root, comm, queue); }, from(root, 0)},
        {"reduce_scatter", [=](auto in, auto out) { return onecclReduceScatter(in, out, n, f32, onecclSum, comm, queue); },
         sums(rank * n)},
        {"scatter", [=](auto in, auto out) { return onecclScatter(in, out, n, f32, root, comm, queue); }, from(root, rank * n)},
        {"allgather", [=](auto in, auto out) { return onecclAllGather(in, out, n, f32, comm, queue); }, parts(0)},
        {"alltoall", [=](auto in, auto out) { return onecclAllToAll(in, out, n, f32, comm, queue); }, parts(rank * n)},
        {"alltoallv",
         [=](auto in, auto out) { return onecclAllToAllV(in, send_counts.data(), out, receive_counts.data(), f32, comm, queue); },
         uneven},
        {"send and recv",
         [=](auto in, auto out) {
             if (rank > 0) OK(onecclRecv(out, n, f32, previous, comm, queue));
             return rank < root ? onecclSend(in, n, f32, next, comm, queue) : onecclSuccess;
         },
         rank > 0 ? from(previous, 0) : Values{}},
        {"group",
         [=](auto in, auto out) {
             OK(onecclGroupStart());
             OK(onecclRecv(out, n, f32, previous, comm, queue));
             OK(onecclSend(in, n, f32, next, comm, queue));
             return onecclGroupEnd();
         },
         from(previous, 0)},
        {"nothing", [=](auto, auto) { return onecclAllReduce(nullptr, nullptr, 0, f32, onecclSum, comm, queue); }, {}},
    };
}

void every_call() {
    auto comm = warm_up(join("every_call"), in_order_queue());
    auto queue = in_order_queue();
    int round = 0;
    for (auto kind : {alloc::device, alloc::shared, alloc::host})
        for (size_t count : {7, 70001})
            for (auto &[name, call, expected] : cases(comm, &queue, count, ++round)) {
                Tensor input(queue, count * size, kind), output(queue, count * size, kind);
                {
                    HeldBack held(queue, Obstacle((round + rank) % 3));
                    input.write_round(round);
                    OK(call(input.at(), output.at()));
                    output.start_read();
                    queue.memset(input.at(), 0, count * sizeof(float));
                }
                check(output.holds(expected), name, round);
            }
    OK(onecclCommDestroy(comm));
}

// The control for the test above: on another queue than the one that is held back, the values are wrong.
void wrong_queue() {
    auto comm = warm_up(join("wrong_queue"), in_order_queue());
    auto queue = in_order_queue(), other = in_order_queue();
    Tensor tensor(queue, 4), result(other, 4);
    {
        HeldBack held(queue, host_task);
        tensor.write_round(0);
        OK(onecclAllReduce(tensor.at(), result.at(), 4, onecclFloat32, onecclSum, comm, &other));
        result.start_read().wait();
    }
    CHECK(result.holds(Values(4, size * poison)));
    OK(onecclCommDestroy(comm));
}

// The host runs far ahead, and the last rank comes late.
void many_calls() {
    auto comm = join("many_calls");
    auto queue = in_order_queue();
    Tensor tensor(queue, 100);
    tensor.write_round(0);
    if (rank == size - 1) usleep(100000);
    for (int call = 0; call < 300; call++) {
        OK(onecclAllReduce(tensor.at(), tensor.at(), 100, onecclFloat32, call < 3 ? onecclSum : onecclMax, comm, &queue));
        if (call % 70 == 69) queue.ext_oneapi_submit_barrier().wait();
    }
    tensor.start_read();
    CHECK(tensor.holds(generate(100, [](size_t index) { return total(index, 0) * size * size; })));
    OK(onecclCommDestroy(comm));
}

// Nothing but the call itself orders the read after the write.
void out_of_order_queue() {
    auto comm = warm_up(join("out_of_order_queue"), in_order_queue());
    sycl::queue queue(in_order_queue().get_device());
    for (int round = 0; round < 8; round++) {
        Tensor tensor(queue, 1000);
        {
            auto obstacle = Obstacle((round + rank) % 3);
            HeldBack held(queue, obstacle == host_task ? none : obstacle);
            // Here a call waits for host tasks, so this one has to end by itself.
            if (obstacle == host_task)
                held.ended = queue.submit([](sycl::handler &handler) { handler.host_task([] { usleep(20000); }); });
            tensor.write_round(round, {held.ended});
            for (auto op : {onecclSum, onecclMax})
                OK(onecclAllReduce(tensor.at(), tensor.at(), 1000, onecclFloat32, op, comm, &queue));
            tensor.start_read();
        }
        check(tensor.holds(generate(1000, [&](size_t index) { return total(index, round); })), "a round", round);
    }
    OK(onecclCommDestroy(comm));
}

// The program's own queue object is gone before the group ends, and the communicator before the queue gets to it.
void short_lives() {
    auto comm = warm_up(join("short_lives"), in_order_queue());
    auto queue = in_order_queue();
    Tensor tensor(queue, 10);
    auto held = std::make_unique<HeldBack>(queue, on_device);
    tensor.write_round(0);
    OK(onecclGroupStart());
    OK(onecclAllReduce(tensor.at(), tensor.at(), 10, onecclFloat32, onecclSum, comm, std::make_unique<sycl::queue>(queue).get()));
    OK(onecclGroupEnd());
    tensor.start_read();
    // Longer than a communicator that is merely dropped waits.
    std::thread late([&] { usleep(2200000), held.reset(); });
    OK(onecclCommDestroy(comm));
    late.join();
    CHECK(tensor.holds(generate(10, [](size_t index) { return total(index, 0); })));
}

// With CCL_OP_SYNC set, a result in host memory is there without a wait for the queue.
void op_sync() {
    auto comm = join("op_sync");
    auto queue = in_order_queue();
    float *number = sycl::malloc_host<float>(1, queue);
    for (int round = 0; round < 4; round++) {
        const bool grouped = round % 2;
        *number = value(rank, 0, round);
        if (rank == 1) usleep(50000);
        if (grouped) OK(onecclGroupStart());
        OK(onecclAllReduce(number, number, 1, onecclFloat32, onecclSum, comm, &queue));
        if (grouped) OK(onecclGroupEnd());
        CHECK(*number == total(0, round));
    }
    queue.wait();
    sycl::free(number, queue);
    OK(onecclCommDestroy(comm));
}

// One thread drives a rank on each of three devices, on memory from onecclMemAlloc.
void one_process() {
    const int ranks = 3, count = 5000;
    onecclComm_t comms[ranks];
    int devices[ranks], device;
    std::vector<sycl::queue> queues;
    void *buffers[ranks];
    for (int of = 0; of < ranks; of++) devices[of] = device_index(of + 1), queues.push_back(in_order_queue(of + 1));
    OK(onecclCommInitAll(comms, ranks, devices));
    for (int of = 0; of < ranks; of++) {
        OK(onecclCommDevice(comms[of], &device));
        CHECK(device == devices[of]);
        OK(onecclSetDevice(device));
        OK(onecclMemAlloc(&buffers[of], count * sizeof(float)));
        CHECK(sycl::get_pointer_type(buffers[of], queues[of].get_context()) == alloc::device);
        CHECK(sycl::get_pointer_device(buffers[of], queues[of].get_context()) == queues[of].get_device());
        queues[of].memcpy(buffers[of], Values(count, 1 << of).data(), count * sizeof(float)).wait();
    }
    OK(onecclGroupStart());
    for (int of = 0; of < ranks; of++)
        OK(onecclAllReduce(buffers[of], buffers[of], count, onecclFloat32, onecclSum, comms[of], &queues[of]));
    OK(onecclGroupEnd());
    for (int of = 0; of < ranks; of++) {
        Values sums(count);
        queues[of].memcpy(sums.data(), buffers[of], count * sizeof(float)).wait();
        CHECK(sums == Values(count, 7));
    }
    for (int of = 0; of < ranks; of++) {
        OK(onecclMemFree(buffers[of]));
        OK(onecclCommDestroy(comms[of]));
    }
}

// Intel's wheels have no third back end, so this stands in front of the runtime's function, and can name one.
bool pretends_cuda = false;

sycl::backend sycl::device::get_backend() const noexcept {
    static auto real = dlsym(RTLD_NEXT, "_ZNK4sycl3_V16device11get_backendEv");
    return pretends_cuda ? backend::ext_oneapi_cuda : reinterpret_cast<backend (*)(const device *)>(real)(this);
}

void wrong_arguments() {
    auto comm = join("wrong_arguments");
    auto queue = in_order_queue();
    sycl::context other_context(queue.get_device());
    Tensor ours(queue, 1 << 20), theirs({other_context, queue.get_device(), sycl::property::queue::in_order{}}, 4);
    auto sum = [&](float *at, size_t count) { return onecclAllReduce(at, at, count, onecclFloat32, onecclSum, comm, &queue); };
    Values ordinary(4);
    // Intel's GPU driver lets every context use every pointer.
    if (sycl::get_pointer_type(theirs.at(), queue.get_context()) == alloc::unknown || !getenv("TEST_ON_HARDWARE"))
        CHECK(sum(theirs.at(), 4) == onecclInvalidArgument && last_error_has(comm, "context"));
    CHECK(sum(ordinary.data(), 4) == onecclInvalidArgument && last_error_has(comm, "is not device, shared or pinned"));
    CHECK(sum(ours.at(), 1 << 28) == onecclInvalidArgument && last_error_has(comm, "allocation"));
    CHECK(onecclSetDevice(99) == onecclInvalidArgument && last_error_has(nullptr, "there are only"));
    CHECK(onecclBroadcast(ours.at(), ours.at(), 4, onecclFloat32, 0, comm, nullptr) == onecclInvalidArgument);
    CHECK(last_error_has(comm, "is device memory"));

    sycl::queue foreign(other_context, queue.get_device());
    pretends_cuda = true;
    CHECK(onecclBroadcast(theirs.at(), theirs.at(), 4, onecclFloat32, 0, comm, &foreign) == onecclInvalidArgument);
    CHECK(last_error_has(comm, "neither Level Zero nor OpenCL"));
    pretends_cuda = false;

    OK(sum(ours.at(), 4));
    ours.start_read();
    CHECK(ours.holds(Values(4, size * poison)));
    OK(onecclCommDestroy(comm));
}

// The call itself may return before anything is known. The queue is held until the program has been given the error.
void expect_failure(onecclComm_t comm, size_t count, const std::string &words) {
    auto queue = in_order_queue();
    Tensor tensor(queue, count);
    bool is_queued = onecclAllReduce(tensor.at(), tensor.at(), count, onecclFloat32, onecclSum, comm, &queue) == onecclSuccess;
    while (onecclCommGetAsyncError(comm) == onecclSuccess) usleep(1000);
    CHECK(last_error_has(comm, words) && (!is_queued || tensor.is_all_nan()));
    CHECK(onecclAllReduce(tensor.at(), tensor.at(), 1, onecclFloat32, onecclSum, comm, &queue) != onecclSuccess);
    CHECK(last_error_has(comm, words));
    queue.wait();
}

void mismatch() { expect_failure(warm_up(join("mismatch"), in_order_queue()), rank == 1 ? 4098 : 4096, "rank 1"); }

onecclComm_t lose_rank_1(const std::string &name) {
    auto comm = warm_up(join(name), in_order_queue());
    float token = 0;
    OK(onecclAllReduce(&token, &token, 1, onecclFloat32, onecclSum, comm, nullptr));
    if (rank == 1) usleep(200000), _exit(0);
    return comm;
}

void death() { expect_failure(lose_rank_1("death"), 4096, "rank 1"); }

// These two are as careless as XCCL, and must not get to their ends.
void never_asks() {
    auto comm = lose_rank_1("never_asks");
    auto queue = in_order_queue();
    Tensor tensor(queue, 10);
    onecclAllReduce(tensor.at(), tensor.at(), 10, onecclFloat32, onecclSum, comm, &queue);
    queue.wait();
}

void ignores_a_refusal() {
    auto comm = join("ignores_a_refusal");
    auto queue = in_order_queue();
    Tensor tensor(queue, 10);
    for (size_t count : {1 << 28, 10}) onecclAllReduce(tensor.at(), tensor.at(), count, onecclFloat32, onecclSum, comm, &queue);
}

void ends_on_a_refusal() {
    auto comm = join("ends_on_a_refusal");
    auto queue = in_order_queue();
    Tensor tensor(queue, 10);
    onecclAllReduce(tensor.at(), tensor.at(), 1 << 28, onecclFloat32, onecclSum, comm, &queue);
}

// Replays take new inputs, between ordinary calls. The communicator's very first calls are the recorded ones.
void graph() {
    auto queue = in_order_queue();
    auto comm = join("graph");
    Tensor input(queue, 1000), passed_on(queue, 1000), output(queue, 1000);
    sycl::ext::oneapi::experimental::command_graph graph(queue);
    graph.begin_recording(queue);
    OK(onecclGroupStart());
    OK(onecclSend(input.at(), 1000, onecclFloat32, next, comm, &queue));
    OK(onecclRecv(passed_on.at(), 1000, onecclFloat32, previous, comm, &queue));
    OK(onecclGroupEnd());
    OK(onecclAllReduce(passed_on.at(), output.at(), 1000, onecclFloat32, onecclSum, comm, &queue));
    graph.end_recording();
    auto executable = graph.finalize();
    for (int round = 0; round < 4; round++) {
        input.write_round(round);
        queue.ext_oneapi_graph(executable);
        OK(onecclAllReduce(output.at(), output.at(), 1000, onecclFloat32, onecclMax, comm, &queue));
        output.start_read();
        check(output.holds(generate(1000, [&](size_t index) { return total(index, round); })), "a replay", round);
    }
    OK(onecclCommDestroy(comm));
}

// The recording holds the program's last call, so nothing later could tell it of the refusal.
template <class Calls> void record(const std::string &name, Calls calls) {
    auto queue = in_order_queue();
    auto comm = join(name);
    Tensor tensor(queue, 10);
    sycl::ext::oneapi::experimental::command_graph graph(queue);
    graph.begin_recording(queue);
    calls([&](void *stream) { onecclAllReduce(tensor.at(), tensor.at(), 10, onecclFloat32, onecclSum, comm, stream); }, &queue);
    graph.end_recording();
}

void records_a_call() {
    record("records_a_call", [](auto sum, auto queue) { sum(queue); });
}

// The second call is refused for its null stream, which keeps the first from starting.
void records_a_refused_group() {
    record("records_a_refused_group", [](auto sum, auto queue) { onecclGroupStart(), sum(queue), sum(nullptr), onecclGroupEnd(); });
}

// Each rank copies into the next one's buffer, which starts within its allocation. On OpenCL that is out of reach.
void windows() {
    auto queue = in_order_queue();
    auto comm = join("windows");
    const size_t count = 1000, bytes = count * sizeof(float), start = 256 * (rank + 1);
    char *memory;
    void *ours, *theirs, *by_index;
    onecclWindow_t window;
    OK(onecclMemAlloc(reinterpret_cast<void **>(&memory), start + 8 + bytes));
    CHECK(onecclCommWindowRegister(comm, memory, rank == 1 ? 1 << 30 : 8, &window, ONECCL_WINDOW_DEFAULT) == onecclInvalidArgument);
    CHECK(last_error_has(nullptr, rank == 1 ? "allocation" : "rank 1") && !window);
    OK(onecclCommWindowRegister(comm, memory + start, 8 + bytes, &window, ONECCL_WINDOW_COLL_SYMMETRIC));
    OK(onecclGetLocalDevicePointer(window, 8, &ours));
    OK(onecclGetPeerDevicePointer(window, 8, next, &theirs));
    OK(onecclGetLsaDevicePointer(window, 8, next, &by_index));
    CHECK(ours == memory + start + 8 && theirs == by_index && !theirs == (queue.get_backend() == sycl::backend::opencl));
    if (theirs) {
        Values values(count, rank);
        queue.memcpy(theirs, values.data(), bytes).wait();
        OK(onecclAllReduce(values.data(), values.data(), 1, onecclFloat32, onecclSum, comm, nullptr));
        queue.memcpy(values.data(), ours, bytes).wait();
        CHECK(values == Values(count, previous));
    }
    OK(onecclCommWindowDeregister(comm, window));
    OK(onecclCommFinalize(comm));
    OK(onecclMemFree(memory));
    OK(onecclCommDestroy(comm));
}

// The program ends while the last rank has yet to make the call.
void early_exit() {
    auto comm = join("early_exit");
    static auto queue = in_order_queue();
    auto *data = sycl::malloc_device<float>(4, queue);
    if (rank == size - 1) usleep(300000);
    onecclBroadcast(data, data, 4, onecclFloat32, 0, comm, &queue);
}

// Rank 0 ends with a call queued that rank 1 never makes.
void exit_alone() {
    auto comm = join("exit_alone");
    static auto queue = in_order_queue();
    auto *data = sycl::malloc_device<float>(4, queue);
    if (rank == 0) OK(onecclAllReduce(data, data, 4, onecclFloat32, onecclSum, comm, &queue));
    float value = 0;
    if (rank == 1) CHECK(onecclRecv(&value, 1, onecclFloat32, 0, comm, nullptr) != onecclSuccess);
}

// As from the destructor of a static, which runs after those of the thread's own variables.
void call_at_exit() {
    static auto comm = join("call_at_exit");
    static auto &queue = *new sycl::queue(in_order_queue());
    static auto &tensor = *new Tensor(queue, 4);
    auto sum = [] {
        OK(onecclAllReduce(tensor.at(), tensor.at(), 4, onecclFloat32, onecclSum, comm, &queue));
        queue.wait();
    };
    sum();
    std::atexit(sum);
}

int main(int argc, char **argv) {
    const std::map<std::string, void (*)()> scenarios = {
        {"every_call", every_call}, {"wrong_queue", wrong_queue}, {"many_calls", many_calls},
        {"out_of_order_queue", out_of_order_queue}, {"xccl", xccl}, {"one_process", one_process},
        {"wrong_arguments", wrong_arguments}, {"mismatch", mismatch}, {"death", death},
        {"short_lives", short_lives}, {"windows", windows}, {"early_exit", early_exit},
        {"call_at_exit", call_at_exit}, {"graph", graph}, {"never_asks", never_asks},
        {"ignores_a_refusal", ignores_a_refusal}, {"op_sync", op_sync}, {"xccl_on_cpp", xccl_on_cpp},
        {"records_a_call", records_a_call}, {"records_a_refused_group", records_a_refused_group},
        {"ends_on_a_refusal", ends_on_a_refusal}, {"exit_alone", exit_alone},
    };
    return play(argc, argv, scenarios);
}
