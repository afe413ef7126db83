// What libccl needs of a SYCL runtime, behind a C interface. src/sycl/plugin.rs is the other side.
//
// This is host code alone, built with g++ once for each libsycl. It is only ever called on the program's own
// threads: the runtime locks a queue while a thread waits for it, and ours must stay free to release it.

#include <sycl/backend/opencl.hpp>
#include <sycl/ext/oneapi/backend/level_zero.hpp>
#include <sycl/sycl.hpp>

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <list>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr auto level_zero = sycl::backend::ext_oneapi_level_zero;
constexpr auto opencl = sycl::backend::opencl;

// Level Zero's context and device, or else an OpenCL queue that stands for both.
struct Native {
    void *context, *device, *opencl_queue;
};

// A device in a context. Sites are kept for ever, which keeps their native handles valid.
struct Site {
    sycl::context context;
    sycl::device device;
    mutable sycl::queue own_queue;
    Native native;
    // The library's kernels, by their native handles.
    mutable std::map<void *, sycl::kernel> kernels;
};

// The kernel's one parameter.
using Arguments = std::array<uint64_t, 24>;

// The runtime reuses a native event as soon as its sycl::event is gone, so these are kept until the queue has passed.
struct Block {
    sycl::event reached, open, passed;
};

Native native_of(const sycl::queue &queue) {
    auto device = queue.get_device();
    if (device.get_backend() == level_zero)
        return {sycl::get_native<level_zero>(queue.get_context()), sycl::get_native<level_zero>(device), nullptr};
    if (device.get_backend() == opencl) return {nullptr, nullptr, sycl::get_native<opencl>(queue)};
    throw std::invalid_argument("its device, " + device.get_info<sycl::info::device::name>() +
                                ", is on neither Level Zero nor OpenCL");
}

// Never destroyed, as the runtime may be gone by the time that this library's destructors run.
auto &sites = *new std::list<Site>;
std::mutex sites_mutex;

const Site &site_of(const sycl::context &context, const sycl::device &device) {
    std::lock_guard lock(sites_mutex);
    for (const auto &site : sites)
        if (site.context == context && site.device == device) return site;
    sycl::queue queue(context, device, sycl::property::queue::in_order{});
    return sites.emplace_back(Site{context, device, queue, native_of(queue), {}});
}

// The devices that an index counts: Level Zero's, as in oneCCL, and OpenCL's where there are none.
std::vector<sycl::device> indexed_devices() {
    std::vector<sycl::device> devices;
    for (auto backend : {level_zero, opencl}) {
        for (const auto &device : sycl::device::get_devices())
            if (device.get_backend() == backend) devices.push_back(device);
        if (!devices.empty()) break;
    }
    return devices;
}

bool records(const sycl::queue &queue) {
    return queue.ext_oneapi_get_state() == sycl::ext::oneapi::experimental::queue_state::recording;
}

sycl::kernel kernel_of(const Site &site, void *module, void *kernel) {
    std::lock_guard lock(sites_mutex);
    if (auto known = site.kernels.find(kernel); known != site.kernels.end()) return known->second;
    auto ours = sycl::ext::oneapi::level_zero::ownership::keep;
    auto bundle = sycl::make_kernel_bundle<level_zero, sycl::bundle_state::executable>(
        {static_cast<ze_module_handle_t>(module), ours}, site.context);
    auto made = sycl::make_kernel<level_zero>({bundle, static_cast<ze_kernel_handle_t>(kernel), ours}, site.context);
    return site.kernels.emplace(kernel, made).first->second;
}

sycl::event await_earlier_work(sycl::queue &queue) {
    auto earlier = queue.ext_oneapi_submit_barrier();
    // Later copies on an out-of-order queue overtake barriers that the runtime keeps back for a host task.
    // A barrier of another queue returns only once the runtime has passed on the one that it names.
    if (!queue.is_in_order() && !records(queue))
        site_of(queue.get_context(), queue.get_device()).own_queue.ext_oneapi_submit_barrier({earlier});
    return earlier;
}

// An OpenCL driver may keep back a whole batch that waits for the host, with the commands before the wait.
void flush(sycl::queue &queue) {
    // The runtime of 2025 waits for the queue when asked to flush it. The back end has opened the loader.
    static auto *loader = dlopen("libOpenCL.so.1", RTLD_LAZY);
    auto retained = sycl::get_native<opencl>(queue);
    for (auto function : {"clFlush", "clReleaseCommandQueue"})
        reinterpret_cast<cl_int (*)(cl_command_queue)>(dlsym(loader, function))(retained);
}

// Gives null, or the text of what `action` threw, valid until this thread's next failure.
template <typename Action> const char *attempt(Action action) noexcept {
    thread_local std::string cause;
    try {
        action();
        return nullptr;
    } catch (const std::exception &failure) {
        cause = failure.what();
    } catch (...) {
        cause = "an unknown exception";
    }
    return cause.c_str();
}

} // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT const int ccl_sycl_interface = 3;

// `identity` is the same for all copies of a queue.
EXPORT const char *ccl_sycl_describe_queue(const sycl::queue *queue, const Site **site, Native *native,
                                           size_t *identity, bool *is_recording) {
    return attempt([&] {
        *is_recording = records(*queue);
        *site = &site_of(queue->get_context(), queue->get_device());
        *native = (*site)->native;
        *identity = std::hash<sycl::queue>{}(*queue);
    });
}

EXPORT const char *ccl_sycl_copy_queue(const sycl::queue *queue, sycl::queue **copy) {
    return attempt([&] { *copy = new sycl::queue(*queue); });
}

EXPORT void ccl_sycl_delete_queue(sycl::queue *queue) { delete queue; }

// The device of that index, in its platform's default context.
EXPORT const char *ccl_sycl_index_site(size_t index, const Site **site) {
    return attempt([&] {
        auto devices = indexed_devices();
        if (index >= devices.size())
            throw std::out_of_range("there are only " + std::to_string(devices.size()) + " devices");
        *site = &site_of(sycl::queue(devices[index]).get_context(), devices[index]);
    });
}

EXPORT const char *ccl_sycl_allocate(const Site *site, size_t bytes, bool on_host, void **address) {
    return attempt([&] {
        auto kind = on_host ? sycl::usm::alloc::host : sycl::usm::alloc::device;
        *address = sycl::aligned_alloc(64, bytes, site->device, site->context, kind);
        if (!*address) throw std::runtime_error("out of memory");
    });
}

EXPORT const char *ccl_sycl_free(const Site *site, void *address) {
    return attempt([&] { sycl::free(address, site->context); });
}

// Looks only in the contexts that have a site.
EXPORT const char *ccl_sycl_is_device_memory(const void *address, bool *found) {
    return attempt([&] {
        std::lock_guard lock(sites_mutex);
        *found = std::any_of(sites.begin(), sites.end(), [&](const Site &site) {
            return sycl::get_pointer_type(address, site.context) == sycl::usm::alloc::device;
        });
    });
}

// The own queue of a site on whose device the memory lies, or null. Several contexts may claim it, so this passes
// over the first `skipped` of them.
EXPORT const char *ccl_sycl_queue_for_memory(const void *address, size_t skipped, sycl::queue **queue) {
    return attempt([&] {
        std::lock_guard lock(sites_mutex);
        *queue = nullptr;
        for (const auto &site : sites) {
            if (sycl::get_pointer_type(address, site.context) != sycl::usm::alloc::device) continue;
            if (sycl::get_pointer_device(address, site.context) != site.device || skipped-- > 0) continue;
            *queue = &site.own_queue;
            return;
        }
    });
}

// Level Zero: runs the library's kernel after all earlier work of the queue, and before all later work.
EXPORT const char *ccl_sycl_launch(sycl::queue *queue, const Site *site, void *const native[2], size_t groups,
                                   size_t group_size, const Arguments *arguments) {
    return attempt([&] {
        auto kernel = kernel_of(*site, native[0], native[1]);
        std::vector<sycl::event> earlier;
        if (!queue->is_in_order()) earlier.push_back(await_earlier_work(*queue));
        auto launched = queue->submit([&](sycl::handler &handler) {
            handler.depends_on(earlier);
            handler.set_arg(0, Arguments(*arguments));
            handler.parallel_for(sycl::nd_range<1>(groups * group_size, group_size), kernel);
        });
        if (!queue->is_in_order()) queue->ext_oneapi_submit_barrier({launched});
        // Peers wait for this kernel, even if nothing here does.
        if (!records(*queue)) queue->ext_oneapi_prod();
    });
}

// OpenCL: has the queue set `flag` when its earlier work is done, and then wait for the native `event`.
// A flag, because asking for a sycl::event's native handle crashes while a host task is pending.
EXPORT const char *ccl_sycl_block(sycl::queue *queue, unsigned char *flag, void *event, Block **result) {
    return attempt([&] {
        auto *block = *result = new Block;
        block->open = sycl::make_event<opencl>({static_cast<cl_event>(event)}, queue->get_context());
        auto earlier = await_earlier_work(*queue);
        block->reached = queue->memset(flag, 1, 1, earlier);
        flush(*queue);
        block->passed = queue->ext_oneapi_submit_barrier({block->reached, block->open});
    });
}

// Deletes the block if its queue has passed it.
EXPORT const char *ccl_sycl_retire(Block *block, bool *deleted) {
    return attempt([&] {
        auto status = block->passed.get_info<sycl::info::event::command_execution_status>();
        *deleted = status == sycl::info::event_command_status::complete;
        if (*deleted) delete block;
    });
}
