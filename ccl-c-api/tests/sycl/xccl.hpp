// PyTorch's XCCL backend: it works on a queue of its own, tied to the compute queue by barriers, ignores the
// results of collectives, and destroys no communicator.
void xccl() {
    auto compute = in_order_queue();
    static auto &stream = *new sycl::queue(in_order_queue());
    auto comm = warm_up(join("xccl"), stream);
    const size_t n = 1000;
    const auto f32 = onecclFloat32;
    int round = 0, count, me, device;
    onecclCommCount(comm, &count), onecclCommUserRank(comm, &me), onecclCommDevice(comm, &device);
    CHECK(count == size && me == rank && device == device_index(rank));
    Tensor factor(compute, 1);
    auto obstacle = on_device;
    auto step = [&](auto call, size_t length, const std::function<float(size_t)> &expected) {
        Tensor input(compute, n * size), output(compute, n * size);
        {
            HeldBack held(compute, obstacle);
            input.write_round(++round);
            factor.write({float(2 + rank)});
            stream.ext_oneapi_submit_barrier({compute.ext_oneapi_submit_barrier()});
            call(input.at(), output.at());
            compute.ext_oneapi_submit_barrier({stream.ext_oneapi_submit_barrier()});
            output.start_read();
            compute.memset(factor.at(), 0, sizeof(float));
        }
        check(output.holds(generate(length, expected)), "a step of XCCL", round);
    };
    // DDP's start: the parameters from rank 0, as bytes like bool and fp8, and then averaged gradients.
    step([&](auto in, auto out) { onecclBroadcast(in, out, 4 * n, onecclUint8, 0, comm, &stream); }, n,
         [&](size_t i) { return value(0, i, round); });
    step([&](auto in, auto out) { onecclAllReduce(in, out, n, f32, onecclAvg, comm, &stream); }, n,
         [&](size_t i) { return total(i, round) / size; });
    for (auto residence : {onecclScalarHostImmediate, onecclScalarDevice}) {
        auto scaled = [&](auto in, auto out) {
            onecclRedOp_t op;
            float immediate = 2 + rank;
            onecclRedOpCreatePreMulSum(&op, residence == onecclScalarDevice ? factor.at() : &immediate, f32, residence, comm);
            onecclReduceScatter(in, out, n, f32, op, comm, &stream);
            onecclRedOpDestroy(op, comm);
        };
        step(scaled, n, [&](size_t i) {
            float sum = 0;
            for (int of = 0; of < size; of++) sum += (2 + of) * value(of, rank * n + i, round);
            return sum;
        });
    }
    auto coalesced = [&](auto in, auto out) {
        onecclGroupStart();
        for (size_t half : {size_t{0}, n / 2}) onecclAllReduce(in + half, out + half, n / 2, f32, onecclSum, comm, &stream);
        onecclGroupEnd();
    };
    step(coalesced, n, [&](size_t i) { return total(i, round); });
    auto gather = [&](auto in, auto out) {
        onecclGroupStart();
        if (rank > 0) onecclSend(in, n, f32, 0, comm, &stream);
        else stream.copy(in, out, n);
        for (int peer = 1; rank == 0 && peer < size; peer++) onecclRecv(out + peer * n, n, f32, peer, comm, &stream);
        onecclGroupEnd();
    };
    step(gather, rank == 0 ? n * size : 0, [&](size_t i) { return value(i / n, i % n, round); });
    auto scatter = [&](auto in, auto out) {
        onecclGroupStart();
        if (rank > 0) onecclRecv(out, n, f32, 0, comm, &stream);
        else stream.copy(in, out, n);
        for (int peer = 1; rank == 0 && peer < size; peer++) onecclSend(in + peer * n, n, f32, peer, comm, &stream);
        onecclGroupEnd();
    };
    step(scatter, n, [&](size_t i) { return value(0, rank * n + i, round); });
    const size_t share = n - rank;
    auto uneven_alltoall = [&](auto in, auto out) {
        onecclGroupStart();
        for (int peer = 0; peer < size; peer++) {
            onecclSend(in + peer * n, n - peer, f32, peer, comm, &stream);
            onecclRecv(out + peer * share, share, f32, peer, comm, &stream);
        }
        onecclGroupEnd();
    };
    step(uneven_alltoall, share * size, [&](size_t i) { return value(i / share, rank * n + i % share, round); });
    // A lone send gets a communicator of its two ranks, or of one, made between the halves of an open group.
    // Its first call sets the device up, which waits for earlier work.
    obstacle = none;
    auto between_two = [&](auto in, auto out) {
        if (rank > 1) return;
        auto pair = join("xccl-0:1", 2, rank);
        rank == 0 ? onecclSend(in, n, f32, 1, pair, &stream) : onecclRecv(out, n, f32, 0, pair, &stream);
    };
    step(between_two, rank == 1 ? n : 0, [&](size_t i) { return value(0, i, round); });
    auto to_self = [&](auto in, auto out) {
        onecclGroupStart(), onecclGroupEnd();
        auto alone = join("xccl-" + std::to_string(rank), 1, 0);
        onecclGroupStart();
        onecclSend(in, n, f32, 0, alone, &stream), onecclRecv(out, n, f32, 0, alone, &stream);
        onecclGroupEnd();
    };
    step(to_self, n, [&](size_t i) { return value(rank, i, round); });
    onecclAllReduce(factor.at(), factor.at(), 1, f32, onecclSum, comm, &stream);
    stream.wait();
    OK(onecclCommGetAsyncError(comm));
}

// Up to PyTorch 2.13 it uses the C++ API, and drops every event.
void xccl_on_cpp() {
    auto queue = in_order_queue();
    ccl::vector_class<ccl::pair_class<int, ccl::device>> devices;
    devices.emplace_back(rank, ccl::create_device(queue.get_device()));
    auto comms = ccl::create_communicators(size, devices, ccl::create_context(queue.get_context()), share_kvs("xccl_on_cpp"));
    const std::optional<ccl::communicator> comm(std::move(comms[0]));
    ccl::stream stream = ccl::create_stream(queue);
    const size_t n = 1000;
    const auto f32 = ccl::datatype::float32;
    for (int round : {0, 1}) {
        Tensor gradients(queue, n), received(queue, n);
        {
            // The first calls set the device up, which waits for earlier work.
            HeldBack held(queue, round ? on_device : none);
            gradients.write_round(round);
            ccl::group_start();
            ccl::send(gradients.at(), n, f32, next, *comm, stream);
            ccl::recv(received.at(), n, f32, previous, *comm, stream);
            ccl::group_end();
            ccl::allreduce(gradients.at(), gradients.at(), n, f32, ccl::reduction::avg, *comm, stream);
            gradients.start_read(), received.start_read();
        }
        CHECK(gradients.holds(generate(n, [&](size_t i) { return total(i, round) / size; })));
        CHECK(received.holds(generate(n, [&](size_t i) { return value(previous, i, round); })));
    }
}
