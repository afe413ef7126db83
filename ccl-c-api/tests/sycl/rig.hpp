// Ranks, values and buffers for the scenarios of program.cpp and cpp_api.cpp.

// As PyTorch does, whose compiler need not know SYCL.
#define CCL_ENABLE_ZE
#define CCL_ENABLE_SYCL

#include <oneapi/ccl.h>
#include <oneapi/ccl.hpp>
#include <sycl/backend/opencl.hpp>
#include <sycl/ext/oneapi/backend/level_zero.hpp>
#include <sycl/sycl.hpp>

#include <dlfcn.h>
#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <functional>
#include <future>
#include <map>
#include <thread>

#define CHECK(condition) check(condition, #condition, __LINE__)
#define OK(call) CHECK((call) == onecclSuccess)

using Values = std::vector<float>;
using sycl::usm::alloc;

const int rank = std::stoi(getenv("RANK")), size = std::stoi(getenv("WORLD_SIZE"));
const int next = (rank + 1) % size, previous = (rank + size - 1) % size;
const float poison = -1;
std::string folder;

void check(bool holds, const char *condition, int line) {
    if (holds) return;
    fprintf(stderr, "rank %d, line %d: %s; last error: %s\n", rank, line, condition, onecclGetLastError(nullptr));
    _exit(1);
}

bool last_error_has(onecclComm_t comm, const std::string &words) {
    return std::string(onecclGetLastError(comm)).find(words) != std::string::npos;
}

// Each rank, index and round has a value of its own, and every sum of them is exact.
float value(int of, size_t index, int round) { return 1 + of + 4 * (index % 4001) + 16384 * (round % 64); }

float total(size_t index, int round) {
    float sum = 0;
    for (int of = 0; of < size; of++) sum += value(of, index, round);
    return sum;
}

Values generate(size_t count, const std::function<float(size_t)> &at) {
    Values values(count);
    for (size_t index = 0; index < count; index++) values[index] = at(index);
    return values;
}

// Ranks share the devices in turn.
int device_index(int of) { return of % sycl::device::get_devices().size(); }

sycl::queue in_order_queue(int of = rank) {
    return sycl::queue{sycl::device::get_devices()[device_index(of)], sycl::property::queue::in_order{}};
}

// One rank makes a value, which the others read from a file.
template <class Value> Value share(const std::string &name, bool makes, const std::function<void(Value &)> &make) {
    Value shared;
    auto *bytes = reinterpret_cast<char *>(&shared);
    auto path = folder + "/" + name;
    if (makes) {
        make(shared);
        std::ofstream(path + ".new").write(bytes, sizeof shared);
        std::filesystem::rename(path + ".new", path);
    }
    while (!std::ifstream(path).read(bytes, sizeof shared)) usleep(2000);
    return shared;
}

onecclUniqueId share_id(const std::string &name, int me) {
    return share<onecclUniqueId>(name, me == 0, [](auto &id) { OK(onecclGetUniqueId(&id)); });
}

std::shared_ptr<ccl::kvs> share_kvs(const std::string &name) {
    auto make = [](auto &address) { address = ccl::create_main_kvs()->get_address(); };
    return ccl::create_kvs(share<ccl::kvs::address_type>(name, rank == 0, make));
}

onecclComm_t join(const std::string &name, int ranks = size, int me = rank) {
    auto id = share_id(name, me);
    onecclComm_t comm;
    OK(onecclSetDevice(device_index(rank)));
    OK(onecclCommInitRank(&comm, ranks, id, me));
    return comm;
}

// A communicator's first call on a device waits for its peers. None after it may.
onecclComm_t warm_up(onecclComm_t comm, sycl::queue queue) {
    OK(onecclAllReduce(nullptr, nullptr, 0, onecclFloat32, onecclSum, comm, &queue));
    queue.wait();
    return comm;
}

// Calls a driver's function whose arguments are all words.
template <typename... Words> uintptr_t driver(const char *file, const char *function, Words... words) {
    return reinterpret_cast<uintptr_t (*)(Words...)>(dlsym(dlopen(file, RTLD_LAZY), function))(words...);
}

// A driver's event, which is never freed, and the function that signals it.
std::pair<sycl::event, std::function<void()>> host_signalled_event(const sycl::context &context) {
    constexpr auto opencl = sycl::backend::opencl, level_zero = sycl::backend::ext_oneapi_level_zero;
    if (context.get_backend() == opencl) {
        const char *file = "libOpenCL.so.1";
        auto event = cl_event(driver(file, "clCreateUserEvent", sycl::get_native<opencl>(context), nullptr));
        return {sycl::make_event<opencl>({event}, context), [=] { driver(file, "clSetUserEventStatus", event, 0); }};
    }
    const char *file = "libze_loader.so.1";
    const uint32_t one_host_visible[8] = {0x10, 0, 0, 0, 1, 1}, first_of_the_pool[8] = {0x11};
    void *pool;
    ze_event_handle_t event;
    driver(file, "zeEventPoolCreate", sycl::get_native<level_zero>(context), one_host_visible, 0, nullptr, &pool);
    driver(file, "zeEventCreate", pool, first_of_the_pool, &event);
    return {sycl::make_event<level_zero>({event, sycl::ext::oneapi::level_zero::ownership::keep}, context),
            [=] { driver(file, "zeEventHostSignal", event); }};
}

// The device stands still as behind a long kernel, or the runtime keeps commands back behind a host task.
enum Obstacle { none, on_device, host_task };

// Keeps a queue from starting anything more until the end of the scope. A call that blocked would hang here.
class HeldBack {
    std::function<void()> release;

  public:
    sycl::event ended;
    HeldBack(sycl::queue &queue, Obstacle obstacle) {
        if (obstacle == on_device) {
            auto [event, signal] = host_signalled_event(queue.get_context());
            ended = queue.ext_oneapi_submit_barrier({event}), release = signal;
        } else if (obstacle == host_task) {
            auto promise = std::make_shared<std::promise<void>>();
            auto wait = [released = promise->get_future().share()] { released.wait(); };
            ended = queue.submit([&](sycl::handler &handler) { handler.host_task(wait); });
            release = [promise] { promise->set_value(); };
        }
    }
    ~HeldBack() {
        if (release) usleep(5000), release();
    }
};

// Memory that is written and read only through a queue, with a guard element on each side.
class Tensor {
    sycl::queue queue;
    size_t count;
    float *memory, *staging;

  public:
    Tensor(sycl::queue queue, size_t count, alloc kind = alloc::device)
        : queue(queue), count(count), memory(sycl::malloc<float>(count + 2, queue, kind)),
          staging(sycl::malloc_host<float>(2 * count + 2, queue)) {
        std::fill_n(staging, 2 * count + 2, poison);
        queue.copy(staging, memory, count + 2).wait();
    }
    Tensor(const Tensor &) = delete;
    ~Tensor() {
        queue.wait();
        sycl::free(memory, queue);
        sycl::free(staging, queue);
    }
    float *at(size_t index = 0) { return memory + 1 + index; }
    void write(const Values &values, const std::vector<sycl::event> &after = {}) {
        std::copy(values.begin(), values.end(), staging + count + 2);
        queue.copy(staging + count + 2, at(), values.size(), after);
    }
    void write_round(int round, const std::vector<sycl::event> &after = {}) {
        write(generate(count, [&](size_t index) { return value(rank, index, round); }), after);
    }
    sycl::event start_read() { return queue.copy(memory, staging, count + 2); }
    bool is_all_nan() {
        start_read().wait();
        return std::all_of(staging + 1, staging + 1 + count, [](float value) { return std::isnan(value); });
    }
    // Whether what was read is `expected`, with nothing else touched.
    bool holds(Values expected) {
        queue.wait();
        expected.resize(count + 1, poison);
        return staging[0] == poison && std::equal(expected.begin(), expected.end(), staging + 1);
    }
};

// Runs the scenarios that the command line names after the folder.
int play(int argc, char **argv, const std::map<std::string, void (*)()> &scenarios) {
    folder = argv[1];
    for (int argument = 2; argument < argc; argument++) {
        scenarios.at(argv[argument])();
        printf("%s passed on %s\n", argv[argument], in_order_queue().get_device().get_info<sycl::info::device::name>().c_str());
        fflush(stdout);
    }
    return 0;
}
