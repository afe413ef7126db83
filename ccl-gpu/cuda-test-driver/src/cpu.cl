// Stands in for kernels/platform.cl on the CPU. A block is one thread.

#define SHARED_WORD(address) (*(volatile __global ulong *)(address))
#define IN_FLIGHT 2
#define RARELY(condition) (condition)

// In hooks.c.
uint cuda_test_block_index(void);
uint cuda_test_block_count(void);
void cuda_test_between_polls(void);

INLINE uint thread_index(void) { return 0; }
INLINE uint thread_count(void) { return 1; }
INLINE uint block_index(void) { return cuda_test_block_index(); }
INLINE uint block_count(void) { return cuda_test_block_count(); }
INLINE void block_barrier(void) {}
INLINE void system_fence(void) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
INLINE void flush_caches(void) {}
INLINE ulong load_acquire(ulong address) { return __atomic_load_n((__global ulong *)address, __ATOMIC_ACQUIRE); }
INLINE uint fetch_add(ulong address, uint addend) { return __atomic_fetch_add((__global uint *)address, addend, __ATOMIC_SEQ_CST); }
INLINE void between_polls(void) { cuda_test_between_polls(); }
