/* A libfabric that demands what the strictest hardware does, and aborts at the first breach.
 *
 * It passes data to the tcp provider of the system's libfabric, on lo. It calls itself "strict", so it counts as
 * a real fabric, and has the NICs nic0, nic1 and nic2, of which the last is down. ccl-rs makes one call at a time.
 *
 * STRICT_FAIL_RECEIVE    the receive, counted from 1, that ends in the error queue
 * STRICT_MESSAGE_BYTES   the longest message
 * STRICT_MAX_UNEXPECTED  the most large messages that may wait for their receives, where all ranks share a process
 * STRICT_PROVIDER        its name. As "cxi" it wants no queue size, and as "efa" it can do without FI_MR_LOCAL
 * STRICT_UNPLUGGED       every send is "busy" for ever, as when the peer's NIC is on another network
 * STRICT_LOW_MEMLOCK     a registration for one transfer fails, as under a small `ulimit -l`
 * STRICT_OLD_KERNEL      a fork makes pinned pages copy-on-write, so it demands fork support and whole pages
 * STRICT_HMEM            it offers FI_HMEM. With "dmabuf" it refuses device memory that is given by address, with
 *                        "address" it refuses a dma-buf, and with "copies" it cannot do without calling CUDA
 * STRICT_NO_WAIT_OBJECT  a completion queue cannot have a descriptor
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define DEMAND(condition) ((condition) ? (void)0 : (fprintf(stderr, "strict libfabric: not %s\n", #condition), abort()))
#define REAL(name) ((__typeof__(&name))dlsym(dlopen("libfabric.so.1", RTLD_NOW), #name))
/* Points an object at a copy of its table, in which calls can then be replaced. */
#define INTERCEPT(table, real, ours) ((real) = *(table), (ours) = (real), (table) = &(ours))

enum { MAX_OPERATIONS = 1024, SCRIBBLE = 0xA5 };
enum { NICS = 3, LARGE = 64 << 10, SEND_QUEUE = 24, RECEIVE_QUEUE = 64, TAG_BITS = 48 };
/* A NIC has room for so many registrations. */
enum { MAX_REGIONS = 2048 };

/* Of libfabric 1.18 and 1.20, whose headers Debian lacks. */
#define MR_DMABUF (1ULL << 40)
enum { OPT_CUDA_API_PERMITTED = 10 };
struct dmabuf {
    int fd;
    uint64_t offset;
    size_t len;
    char *base_addr;
};

struct region {
    struct fid_mr mr;
    const char *start;
    size_t len;
    uint64_t access;
    struct fid *domain, *endpoint;
    bool enabled;
    enum fi_hmem_iface iface;
    /* Where a dma-buf is mapped, since the CPU may have no access at its own address. */
    char *mapping;
    struct region *next;
};

static struct operation {
    void *context;
    struct fid *endpoint;
    struct region *region;
    uint64_t direction, tag;
    size_t len;
    bool is_unexpected;
} operations[MAX_OPERATIONS];

static struct region *regions;
static struct fi_info *tcp;
static size_t receives_until_failure, calls, sent[NICS];
static void *failed_context;
static uint64_t direction_to_stall;
static bool has_fork_support, needs_registration = true, permits_cuda_calls = true;

static size_t setting(const char *name, size_t otherwise) { return getenv(name) ? strtoul(getenv(name), NULL, 10) : otherwise; }
static const char *provider(void) { return getenv("STRICT_PROVIDER") ?: "strict"; }
static bool has_hmem(const char *kind) { return strcmp(getenv("STRICT_HMEM") ?: "", kind) == 0; }
static bool is_named(const char *name) { return strcmp(provider(), name) == 0; }

/* For tests: `StrictCounts` in tests/support. */
static struct counts {
    size_t open_sends, open_receives, large_sends, unexpected, longest;
    size_t staging_registrations, transfer_registrations, device_registrations, dmabuf_registrations;
    size_t live_transfer_registrations, live_device_registrations;
    size_t device_bytes_sent, device_bytes_received, device_bytes_copied, open_device_receives;
    size_t endpoints_closed, sleeps;
} counts;

struct counts strict_take_counts(void) {
    struct counts taken = counts;
    counts = (struct counts){0};
    for (struct region *region = regions; region; region = region->next) {
        taken.live_transfer_registrations += region->access != (FI_SEND | FI_RECV);
        taken.live_device_registrations += region->iface != FI_HMEM_SYSTEM;
    }
    return taken;
}

/* For tests: the next large transfer in the caller's memory never ends, and cannot be cancelled. */
void strict_stall(bool is_send) { direction_to_stall = is_send ? FI_SEND : FI_RECV; }

/* What libibverbs has. 2 means that no fork support is needed. */
int ibv_is_fork_initialized(void) { return getenv("STRICT_OLD_KERNEL") ? has_fork_support : 2; }
int ibv_fork_init(void) {
    DEMAND(!tcp);
    has_fork_support = true;
    return 0;
}

static bool is_kept_from_children(const void *address) {
    FILE *maps = fopen("/proc/self/smaps", "r");
    char line[512];
    bool is_inside = false;
    for (size_t start, end; fgets(line, sizeof line, maps) && !(is_inside && strstr(line, "VmFlags:"));)
        if (sscanf(line, "%zx-%zx ", &start, &end) == 2) is_inside = start <= (size_t)address && (size_t)address < end;
    fclose(maps);
    return is_inside && strstr(line, " dc");
}

/* For tests: bytes sent through a NIC, and whether one covers an address now. */
size_t strict_sent(size_t nic) { return sent[nic]; }
bool strict_is_registered(const char *start, size_t len) {
    for (struct region *region = regions; region; region = region->next)
        if (region->start < start + len && start < region->start + region->len) return true;
    return false;
}

/* Registrations. A domain's context is the number of its NIC, and an endpoint's context is its domain. */

static int close_region(struct fid *fid) {
    struct region *region = (struct region *)fid, **link = &regions;
    /* Closing a registration is how an operation is given up, but then its endpoint must close before any call. */
    for (int at = 0; at < MAX_OPERATIONS; at++)
        if (operations[at].context && operations[at].region == region) operations[at].region = NULL;
    while (*link != region) link = &(*link)->next;
    *link = region->next;
    if (region->mapping) munmap(region->mapping, region->len);
    free(region);
    return 0;
}

static int bind_region(struct fid *fid, struct fid *endpoint, uint64_t flags) {
    struct region *region = (struct region *)fid;
    DEMAND(flags == 0 && endpoint->fclass == FI_CLASS_EP && endpoint->context == region->domain);
    region->endpoint = endpoint;
    return 0;
}

static int enable_region(struct fid *fid, int command, void *argument) {
    struct region *region = (struct region *)fid;
    DEMAND(command == FI_ENABLE && !argument && region->endpoint);
    region->enabled = true;
    return 0;
}

static struct region *add_region(struct fid *domain, const void *start, size_t len, uint64_t access, uint64_t key) {
    static struct fi_ops ops = {sizeof ops, .close = close_region, .bind = bind_region, .control = enable_region};
    size_t others = 0;
    for (struct region *other = regions; other; other = other->next) {
        others += other->domain == domain;
        DEMAND(other->domain != domain || other->mr.key != key);
    }
    DEMAND(len > 0 && key <= UINT32_MAX && others < MAX_REGIONS);
    struct region *region = malloc(sizeof *region);
    *region = (struct region){{{FI_CLASS_MR, NULL, &ops}, region, key}, start, len, access, domain, .next = regions};
    return regions = region;
}

static bool is_on_device(const char *start, size_t len) {
    for (struct region *region = regions; region; region = region->next)
        if (region->iface && region->start < start + len && start < region->start + region->len) return true;
    return false;
}

static int register_memory(struct fid *domain, const void *start, size_t len, uint64_t access, uint64_t offset,
                           uint64_t key, uint64_t flags, struct fid_mr **mr, void *context) {
    DEMAND(offset == 0 && flags == 0 && !context && !is_on_device(start, len));
    if (getenv("STRICT_OLD_KERNEL"))
        DEMAND(has_fork_support && ((size_t)start | len) % getpagesize() == 0 && is_kept_from_children(start));
    bool is_staging = access == (FI_SEND | FI_RECV);
    if (!is_staging && getenv("STRICT_LOW_MEMLOCK")) return -FI_ENOMEM;
    ++*(is_staging ? &counts.staging_registrations : &counts.transfer_registrations);
    *mr = &add_region(domain, start, len, access, key)->mr;
    return 0;
}

/* Where the process has loaded a CUDA driver, demands that it knows the memory as that device's. */
static void check_with_cuda(const char *start, int device) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!driver) return;
    enum { MEMORY_TYPE = 2, DEVICE_ORDINAL = 9, DEVICE_MEMORY = 2 };
    int (*get)(unsigned, int *, void **, const void *) = dlsym(driver, "cuPointerGetAttributes");
    uint64_t type = 0, ordinal = 0;
    DEMAND(get(2, (int[]){MEMORY_TYPE, DEVICE_ORDINAL}, (void *[]){&type, &ordinal}, start) == 0);
    DEMAND(type == DEVICE_MEMORY && ordinal == (uint64_t)device);
}

static int register_device_memory(struct fid *domain, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **mr) {
    DEMAND(getenv("STRICT_HMEM") && attr->iov_count == 1 && attr->offset == 0 && (flags & ~MR_DMABUF) == 0);
    DEMAND(attr->iface == FI_HMEM_ZE || (attr->iface == FI_HMEM_CUDA && !permits_cuda_calls));
    if (has_hmem(flags ? "address" : "dmabuf")) return -FI_EFAULT;
    const struct dmabuf *dmabuf = flags ? (const struct dmabuf *)attr->mr_iov : NULL;
    const char *start = dmabuf ? dmabuf->base_addr + dmabuf->offset : attr->mr_iov->iov_base;
    size_t len = dmabuf ? dmabuf->len : attr->mr_iov->iov_len;
    if (attr->iface == FI_HMEM_CUDA) check_with_cuda(start, attr->device.cuda);
    struct region *region = add_region(domain, start, len, attr->access, attr->requested_key);
    region->iface = attr->iface;
    if (dmabuf) region->mapping = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, dmabuf->fd, dmabuf->offset);
    DEMAND(region->mapping != MAP_FAILED);
    counts.device_registrations++;
    counts.dmabuf_registrations += dmabuf != NULL;
    *mr = &region->mr;
    return 0;
}

/* Transfers */

static struct fi_ops_tagged real_tagged, our_tagged;

/* The registration that a transfer has to name. */
static struct region *region_of(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t direction) {
    static struct region unregistered;
    const char *start = message->msg_iov->iov_base;
    size_t len = message->msg_iov->iov_len;
    if (!needs_registration && !is_on_device(start, len)) return &unregistered;
    struct region *region = regions;
    while (region && region != message->desc[0]) region = region->next;
    DEMAND(region && region->access & direction && region->domain == ep->fid.context);
    DEMAND(!needs_registration || (region->enabled && region->endpoint == &ep->fid));
    DEMAND(region->start <= start && start + len <= region->start + region->len);
    return region;
}

static void raise_to(size_t *most, size_t value) { *most = value > *most ? value : *most; }

static void count(struct operation *new) {
    size_t open_large = 0, open_on_device = 0, open_unexpected = 0;
    struct operation *receive = NULL;
    bool is_send = new->direction == FI_SEND;
    for (struct operation *other = operations; other < operations + MAX_OPERATIONS; other++) {
        if (!other->context) continue;
        open_large += other->direction == new->direction && other->len >= LARGE;
        open_on_device += other->direction == new->direction && other->region->iface;
        if (!is_send && other->tag == new->tag) other->is_unexpected = false;
        open_unexpected += other->is_unexpected && other->endpoint == new->endpoint;
        if (is_send && other->direction == FI_RECV && other->tag == new->tag) receive = other;
    }
    if (is_send) sent[(size_t)((struct fid *)new->endpoint->context)->context] += new->len;
    if (new->region->iface) *(is_send ? &counts.device_bytes_sent : &counts.device_bytes_received) += new->len;
    if (new->region->iface && !is_send) raise_to(&counts.open_device_receives, open_on_device);
    if (receive && (new->region->iface || receive->region->iface)) counts.device_bytes_copied += new->len;
    if (new->len < LARGE) return;
    raise_to(is_send ? &counts.open_sends : &counts.open_receives, open_large);
    raise_to(&counts.longest, new->len);
    counts.large_sends += is_send;
    new->is_unexpected = is_send && !receive;
    counts.unexpected += new->is_unexpected;
    DEMAND(open_unexpected <= setting("STRICT_MAX_UNEXPECTED", SEND_QUEUE));
}

static ssize_t transfer(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t flags, uint64_t direction) {
    DEMAND(message->iov_count == 1 && message->desc && message->context && message->tag >> TAG_BITS == 0);
    struct region *region = region_of(ep, message, direction);
    struct iovec data = *message->msg_iov;
    DEMAND(data.iov_len <= setting("STRICT_MESSAGE_BYTES", 4096));

    size_t queued = 0;
    struct operation *free_place = NULL;
    for (struct operation *other = operations; other < operations + MAX_OPERATIONS; other++) {
        DEMAND(other->context != message->context && (!other->context || other->region));
        if (!other->context) free_place = other;
        queued += other->context && other->endpoint == &ep->fid && other->direction == direction;
    }
    DEMAND(free_place && queued < (direction == FI_SEND ? SEND_QUEUE : RECEIVE_QUEUE));
    if (++calls % 23 == 0 || (direction == FI_SEND && getenv("STRICT_UNPLUGGED"))) return -FI_EAGAIN;

    if (region->mapping) data.iov_base = region->mapping + ((const char *)data.iov_base - region->start);
    struct fi_msg_tagged plain = *message;
    plain.desc = NULL;
    plain.msg_iov = &data;
    memset(message->context, SCRIBBLE, sizeof(struct fi_context2));
    ssize_t code = 0;
    if (direction == direction_to_stall && region->access == direction && data.iov_len >= LARGE)
        direction_to_stall = 0;
    else
        code = (direction == FI_SEND ? real_tagged.sendmsg : real_tagged.recvmsg)(ep, &plain, flags);
    if (code) return code;
    *free_place = (struct operation){message->context, &ep->fid, region, direction, message->tag, data.iov_len};
    count(free_place);
    return 0;
}

static ssize_t send_message(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t flags) {
    return transfer(ep, message, flags, FI_SEND);
}

static ssize_t receive_message(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t flags) {
    return transfer(ep, message, flags, FI_RECV);
}

/* Completions */

static struct fi_ops_cq real_cq, our_cq;

static void retire(void *context) {
    for (struct operation *operation = operations; context && operation < operations + MAX_OPERATIONS; operation++) {
        if (operation->context != context) continue;
        DEMAND(operation->region);
        for (size_t at = 0; at < sizeof(struct fi_context2); at++) DEMAND(((unsigned char *)context)[at] == SCRIBBLE);
        operation->context = NULL;
    }
}

static ssize_t read_completions(struct fid_cq *cq, void *entries, size_t room) {
    struct fi_cq_msg_entry *entry = entries;
    ssize_t taken = real_cq.read(cq, entry, receives_until_failure > 0 ? 1 : room);
    for (ssize_t at = 0; at < taken; at++) retire(entry[at].op_context);
    if (taken == 1 && entry->flags & FI_RECV && receives_until_failure > 0 && --receives_until_failure == 0) {
        failed_context = entry->op_context;
        return -FI_EAVAIL;
    }
    return taken;
}

static ssize_t read_error(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t flags) {
    if (failed_context) {
        *entry = (struct fi_cq_err_entry){.op_context = failed_context, .err = FI_EIO, .prov_errno = 12345};
        failed_context = NULL;
        return 1;
    }
    ssize_t taken = real_cq.readerr(cq, entry, flags);
    if (taken == 1) retire(entry->op_context);
    return taken;
}

static const char *describe_error(struct fid_cq *cq, int code, const void *data, char *text, size_t len) {
    return code == 12345 ? strncpy(text, "the cable is loose", len) : real_cq.strerror(cq, code, data, text, len);
}

/* Opening and closing */

static struct fi_ops_fabric real_fabric, our_fabric;
static struct fi_ops_domain real_domain, our_domain;
static struct fi_ops real_endpoint, our_endpoint;
static struct fi_ops_ep real_options, our_options;

static int set_option(struct fid *endpoint, int level, int name, const void *value, size_t len) {
    DEMAND(endpoint && level == FI_OPT_ENDPOINT && name == OPT_CUDA_API_PERMITTED && len == sizeof(bool));
    if (has_hmem("copies")) return -FI_EOPNOTSUPP;
    permits_cuda_calls = *(const bool *)value;
    return 0;
}

static int try_wait(struct fid_fabric *fabric, struct fid **queues, int how_many) {
    DEMAND(!getenv("STRICT_NO_WAIT_OBJECT"));
    int code = failed_context ? -FI_EAGAIN : real_fabric.trywait(fabric, queues, how_many);
    counts.sleeps += code == 0;
    return code;
}

static int close_endpoint(struct fid *endpoint) {
    for (struct region *region = regions; region; region = region->next) DEMAND(region->endpoint != endpoint);
    for (int at = 0; at < MAX_OPERATIONS; at++)
        if (operations[at].endpoint == endpoint) operations[at].context = NULL;
    counts.endpoints_closed++;
    return real_endpoint.close(endpoint);
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context) {
    DEMAND(info->mode & FI_CONTEXT2 && !context);
    int code = real_domain.endpoint(domain, tcp, ep, domain);
    if (code) return code;
    INTERCEPT((*ep)->fid.ops, real_endpoint, our_endpoint);
    our_endpoint.close = close_endpoint;
    INTERCEPT((*ep)->ops, real_options, our_options);
    our_options.setopt = set_option;
    real_tagged = *(*ep)->tagged;
    our_tagged = (struct fi_ops_tagged){sizeof our_tagged, .sendmsg = send_message, .recvmsg = receive_message};
    (*ep)->tagged = &our_tagged;
    return 0;
}

static int open_cq(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq, void *context) {
    DEMAND(attr->format == FI_CQ_FORMAT_MSG);
    DEMAND(is_named("cxi") ? attr->size == 0 : attr->size >= SEND_QUEUE + RECEIVE_QUEUE);
    /* libfabric 2.7 appends a pointer. */
    DEMAND(!((void **)(&attr->wait_set))[1]);
    if (attr->wait_obj != FI_WAIT_NONE && getenv("STRICT_NO_WAIT_OBJECT")) return -FI_ENOSYS;
    int code = real_domain.cq_open(domain, attr, cq, context);
    if (code) return code;
    INTERCEPT((*cq)->ops, real_cq, our_cq);
    our_cq.read = read_completions;
    our_cq.readerr = read_error;
    our_cq.strerror = describe_error;
    return 0;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context) {
    static struct fi_ops_mr mr = {sizeof mr, .reg = register_memory, .regattr = register_device_memory};
    DEMAND(info->nic->link_attr->state == FI_LINK_UP && !context);
    int code = real_fabric.domain(fabric, tcp, domain, (void *)strtoul(info->domain_attr->name + strlen("nic"), NULL, 10));
    if (code) return code;
    INTERCEPT((*domain)->ops, real_domain, our_domain);
    our_domain.endpoint = open_endpoint;
    our_domain.cq_open = open_cq;
    (*domain)->mr = &mr;
    return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) {
    DEMAND(is_named(attr->prov_name));
    int code = REAL(fi_fabric)(tcp->fabric_attr, fabric, context);
    if (code) return code;
    INTERCEPT((*fabric)->ops, real_fabric, our_fabric);
    our_fabric.domain = open_domain;
    our_fabric.trywait = try_wait;
    return 0;
}

/* libfabric copies and frees a NIC's attributes through its table. Ours are static. */
static int keep_nic(struct fid *nic) { return nic == NULL; }
static int share_nic(struct fid *nic, int command, void *copy) {
    *(struct fid **)copy = nic;
    return command == FI_DUP ? 0 : -FI_ENOSYS;
}

static struct fi_info *offer(int number, bool with_hmem, struct fi_info *next) {
    static struct fi_ops ops = {sizeof ops, .close = keep_nic, .control = share_nic};
    static struct fi_link_attr links[NICS] = {{.state = FI_LINK_UP}, {.state = FI_LINK_UP}, {.state = FI_LINK_DOWN}};
    static struct fid_nic nics[NICS];
    struct fi_info *info = REAL(fi_dupinfo)(tcp);
    nics[number] = (struct fid_nic){{FI_CLASS_NIC, NULL, &ops}, .link_attr = &links[number]};
    info->nic = &nics[number];
    info->next = next;
    info->mode = FI_CONTEXT2;
    info->tx_attr->size = SEND_QUEUE;
    info->rx_attr->size = RECEIVE_QUEUE;
    info->ep_attr->max_msg_size = setting("STRICT_MESSAGE_BYTES", 4096);
    info->ep_attr->mem_tag_format = 0xAAAAAAAAAAAAAAAA >> (64 - TAG_BITS);
    info->domain_attr->mr_mode = needs_registration ? FI_MR_LOCAL | FI_MR_ENDPOINT : 0;
    if (with_hmem) {
        info->caps |= FI_HMEM;
        info->domain_attr->mr_mode |= FI_MR_HMEM;
    }
    info->fabric_attr->prov_name = strdup(provider());
    DEMAND(asprintf(&info->domain_attr->name, "nic%d", number) > 0);
    return info;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
               struct fi_info **list) {
    needs_registration = !is_named("efa") || hints->domain_attr->mr_mode & FI_MR_LOCAL;
    const int mr_mode = needs_registration ? FI_MR_LOCAL | FI_MR_ENDPOINT : 0;
    if (!(hints->mode & FI_CONTEXT2) || (hints->domain_attr->mr_mode & mr_mode) != mr_mode) return -FI_ENODATA;
    bool with_hmem = hints->caps & FI_HMEM;
    if (with_hmem && !(getenv("STRICT_HMEM") && hints->domain_attr->mr_mode & FI_MR_HMEM)) return -FI_ENODATA;
    DEMAND(!with_hmem || version >= FI_VERSION(1, 20));
    if (!tcp) {
        receives_until_failure = setting("STRICT_FAIL_RECEIVE", 0);
        struct fi_info *wanted = REAL(fi_dupinfo)(hints);
        wanted->fabric_attr->prov_name = strdup("tcp");
        wanted->domain_attr->name = strdup("lo");
        wanted->domain_attr->mr_mode = 0;
        int code = REAL(fi_getinfo)(FI_VERSION(1, 17), node, service, flags, wanted, &tcp);
        if (code) return code;
    }
    *list = offer(1, with_hmem, offer(2, with_hmem, offer(0, with_hmem, NULL)));
    return 0;
}

uint32_t fi_version(void) { return getenv("STRICT_HMEM") ? FI_VERSION(1, 20) : REAL(fi_version)(); }
const char *fi_strerror(int code) { return REAL(fi_strerror)(code); }
struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo)(info); }
void fi_freeinfo(struct fi_info *info) { REAL(fi_freeinfo)(info); }
