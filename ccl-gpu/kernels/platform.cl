// What CUDA and Level Zero spell differently. Loads and stores here are of words that another device or the host
// also uses, so they order memory at system scope.

#define SHARED_WORD(address) (*(volatile __global ulong *)(address))

#ifdef __NVPTX__

#define IN_FLIGHT 8
#define KERNEL __kernel

// A small call lasts a few thousand cycles, so rare code is kept out of its way.
#define RARELY(condition) __builtin_expect((condition) != 0, 0)

INLINE uint thread_index(void) { return __nvvm_read_ptx_sreg_tid_x(); }
INLINE uint thread_count(void) { return __nvvm_read_ptx_sreg_ntid_x(); }
INLINE uint block_index(void) { return __nvvm_read_ptx_sreg_ctaid_x(); }
INLINE uint block_count(void) { return __nvvm_read_ptx_sreg_nctaid_x(); }
INLINE void block_barrier(void) { __syncthreads(); }
INLINE void system_fence(void) { __asm__ volatile("fence.acq_rel.sys;" ::: "memory"); }

// Volatile accesses pass the caches by themselves.
INLINE void flush_caches(void) {}

INLINE ulong load_acquire(ulong address) {
    ulong value;
    __asm__ volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
    return value;
}

INLINE uint fetch_add(ulong address, uint addend) {
    uint old;
    __asm__ volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;" : "=r"(old) : "l"(address), "r"(addend) : "memory");
    return old;
}

#else

#define IN_FLIGHT 2
#define RARELY(condition) (condition)

// Intel's compiler would take 32 work items a thread, whose registers then spill to scratch memory.
#define KERNEL __kernel __attribute__((intel_reqd_sub_group_size(16)))

// OpenCL C 1.2 has no fence beyond the device, but its SPIR-V can have one.
__attribute__((overloadable, convergent)) void __spirv_MemoryBarrier(int scope, int semantics);
enum { CROSS_DEVICE = 0, ACQUIRE_RELEASE = 0x8, GLOBAL_MEMORY = 0x200 };

INLINE uint thread_index(void) { return get_local_id(0); }
INLINE uint thread_count(void) { return get_local_size(0); }
INLINE uint block_index(void) { return get_group_id(0); }
INLINE uint block_count(void) { return get_num_groups(0); }
INLINE void block_barrier(void) { barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE); }
INLINE void system_fence(void) { __spirv_MemoryBarrier(CROSS_DEVICE, ACQUIRE_RELEASE | GLOBAL_MEMORY); }
INLINE void flush_caches(void) { system_fence(); }

// Not an atomic load, which becomes a read-modify-write that PCIe need not carry. The fence also keeps the next
// poll from being served by a cache.
INLINE ulong load_acquire(ulong address) {
    ulong value = SHARED_WORD(address);
    system_fence();
    return value;
}

INLINE uint fetch_add(ulong address, uint addend) {
    system_fence();
    uint old = atomic_add((volatile __global uint *)address, addend);
    system_fence();
    return old;
}

#endif

INLINE void between_polls(void) {}
