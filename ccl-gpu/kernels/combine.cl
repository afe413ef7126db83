// The one device kernel: folds sources from the left and writes the result to every target.
//
// It is compiled once for each element format, named by -DFORMAT_F32 and so on, and gives the bits of the
// host's kernels. It calls no library function, so that plain clang turns it into PTX. src/kernel.rs writes
// the steps that it reads. After a change, run `cargo xtask kernels`.

#pragma OPENCL FP_CONTRACT OFF

#define INLINE static inline __attribute__((always_inline))
#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)

// An item is the 16 bytes that one work item takes from each source at a time.
#define ITEM 16
#define LANES (ITEM / SIZE)
#define OPERANDS 16

enum { SUM, PROD, MIN, MAX, AVG, PREMUL_SUM, AND, OR, XOR, COPY };
enum { SIGNED = 1, FINAL = 2 };

typedef __global uchar *Address;

// ---- Formats: each says how to widen, combine and narrow its elements. ----

#if defined FORMAT_INT8
#define SIZE 1
#elif defined FORMAT_INT16
#define SIZE 2
#elif defined FORMAT_INT32
#define SIZE 4
#elif defined FORMAT_INT64
#define SIZE 8
#elif defined FORMAT_E4M3
#define SIZE 1
#define MANTISSA 3
#define BIAS 7
#define NOT_A_NUMBER 0x7F
#elif defined FORMAT_E5M2
#define SIZE 1
#define MANTISSA 2
#define BIAS 15
#define NOT_A_NUMBER 0x7E
#elif defined FORMAT_F16
#define SIZE 2
#define MANTISSA 10
#define BIAS 15
#define NOT_A_NUMBER 0x7E00
#elif defined FORMAT_BF16
#define SIZE 2
#define NOT_A_NUMBER 0x7FC0
#elif defined FORMAT_F32
#define SIZE 4
#define NOT_A_NUMBER 0x7FC00000
#elif defined FORMAT_F64
#define SIZE 8
#define NOT_A_NUMBER 0x7FF8000000000000
#elif defined FORMAT_BYTES
#define SIZE 1
#endif

#if SIZE == 8
typedef ulong Bits;
#else
typedef uint Bits;
#endif

#ifdef NOT_A_NUMBER

#ifdef FORMAT_F64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double Value;
#else
typedef float Value;
#endif

typedef union { Bits bits; Value value; } Pun;
INLINE Value value_of(Bits bits) { Pun pun; pun.bits = bits; return pun.value; }
INLINE Bits bits_of(Value value) { Pun pun; pun.value = value; return pun.bits; }

#if defined MANTISSA

#define SIGN (1u << (8 * SIZE - 1))
#define DROPPED (23 - MANTISSA)
#define REBIAS ((127u - BIAS) << 23)
#define INFINITE (SIGN - (1u << MANTISSA))

INLINE Value widen(Bits bits, uint flags) {
    uint magnitude = bits & (SIGN - 1), wide = (magnitude << DROPPED) + REBIAS;
    if (magnitude < 1u << MANTISSA) wide = bits_of((float)magnitude * value_of((128u - BIAS - MANTISSA) << 23));
#ifdef FORMAT_E4M3
    if (magnitude == NOT_A_NUMBER) wide = 0x7FC00000;
#else
    if (magnitude >= INFINITE) wide |= 0x7F800000;
#endif
    return value_of(wide | (bits & SIGN) << (32 - 8 * SIZE));
}

INLINE Bits round_once(Value value) {
    uint wide = bits_of(value) & 0x7FFFFFFF;
    uint magnitude = (wide - REBIAS + (1u << (DROPPED - 1)) - 1 + (wide >> DROPPED & 1)) >> DROPPED;
    // Adding a number whose last place is the smallest subnormal lets the adder do the rounding.
    uint anchor = (128u - BIAS + DROPPED) << 23;
    if (wide < REBIAS + (1u << 23)) magnitude = bits_of(value_of(wide) + value_of(anchor)) - anchor;
#ifdef FORMAT_E4M3
    if (magnitude >= NOT_A_NUMBER) return NOT_A_NUMBER;
#else
    if (magnitude > INFINITE) magnitude = INFINITE;
#endif
    return magnitude | (bits_of(value) >> (32 - 8 * SIZE) & SIGN);
}

#elif defined FORMAT_BF16

INLINE Value widen(Bits bits, uint flags) { return value_of(bits << 16); }
INLINE Bits round_once(Value value) { return (bits_of(value) + 0x7FFF + (bits_of(value) >> 16 & 1)) >> 16; }

#else

INLINE Value widen(Bits bits, uint flags) { return value_of(bits); }
INLINE Bits round_once(Value value) { return bits_of(value); }

#endif

INLINE Bits narrow(Value value) { return value != value ? NOT_A_NUMBER : round_once(value); }
INLINE Value add(Value a, Value b) { return a + b; }
INLINE Value multiply(Value a, Value b) { return a * b; }
INLINE Value divide(Value sum, uint ranks, uint flags) { return sum / (Value)ranks; }
INLINE Value factor_of(ulong word) { return value_of((Bits)word); }

// Equal values differ only as zeros do, and the sum of unordered ones is a NaN.
INLINE Value least(Value a, Value b, uint flags) {
    return a < b ? a : b < a ? b : a == b ? value_of(bits_of(a) | bits_of(b)) : a + b;
}
INLINE Value greatest(Value a, Value b, uint flags) {
    return a > b ? a : b > a ? b : a == b ? value_of(bits_of(a) & bits_of(b)) : a + b;
}

INLINE Value load_partial(Address at, uint width, uint flags) { return *(__global Value *)at; }
INLINE void store_partial(Address at, uint width, Value value) { *(__global Value *)at = value; }

#else

// Only the average of 64-bit integers uses the high half.
typedef struct { ulong low, high; } Value;

INLINE Value extend(ulong bits, uint width, uint flags) {
    uint spare = 64 - 8 * width;
    Value value = {bits, 0};
    if (flags & SIGNED) {
        value.low = (long)(bits << spare) >> spare;
        value.high = (long)value.low >> 63;
    }
    return value;
}

INLINE Value factor_of(ulong word) { Value value = {word, 0}; return value; }
INLINE Value widen(Bits bits, uint flags) { return extend(bits, SIZE, flags); }
INLINE Bits narrow(Value value) { return value.low & ~0ul >> (64 - 8 * SIZE); }
INLINE Value multiply(Value a, Value b) { return factor_of(a.low * b.low); }

INLINE Value add(Value a, Value b) {
    Value sum = {a.low + b.low, 0};
    if (SIZE == 8) sum.high = a.high + b.high + (sum.low < a.low);
    return sum;
}

INLINE Value divide(Value sum, uint ranks, uint flags) {
    bool negative = (long)(SIZE == 8 ? sum.high : sum.low) < 0;
    ulong low = negative ? -sum.low : sum.low, quotient = low / ranks;
    if (SIZE == 8) {
        ulong high = negative ? ~sum.high + (low == 0) : sum.high, upper = high << 32 | low >> 32;
        ulong digit = upper / ranks;
        quotient = digit << 32 | ((upper - digit * ranks) << 32 | (uint)low) / ranks;
    }
    return factor_of(negative ? -quotient : quotient);
}

INLINE bool below(Value a, Value b, uint flags) { return flags & SIGNED ? (long)a.low < (long)b.low : a.low < b.low; }
INLINE Value least(Value a, Value b, uint flags) { return factor_of(below(a, b, flags) ? a.low : b.low); }
INLINE Value greatest(Value a, Value b, uint flags) { return factor_of(below(a, b, flags) ? b.low : a.low); }

#define WIDE (SIZE == 1 ? 4 : SIZE == 8 ? 16 : 8)

INLINE ulong load_integer(Address at, const uint width) {
    return width == 1 ? *at : width == 2 ? *(__global ushort *)at : width == 4 ? *(__global uint *)at : *(__global ulong *)at;
}

INLINE void store_integer(Address at, const uint width, ulong bits) {
    if (width == 1) *at = bits;
    else if (width == 2) *(__global ushort *)at = bits;
    else if (width == 4) *(__global uint *)at = bits;
    else *(__global ulong *)at = bits;
}

INLINE Value load_partial(Address at, uint width, uint flags) {
    if (width == SIZE) return extend(load_integer(at, SIZE), SIZE, flags);
    Value value = extend(load_integer(at, WIDE), SIZE == 1 ? 4 : 8, SIGNED);
    if (SIZE == 8) value.high = load_integer(at + 8, 8);
    return value;
}

INLINE void store_partial(Address at, uint width, Value value) {
    if (width == SIZE) store_integer(at, SIZE, value.low);
    else store_integer(at, WIDE, value.low);
    if (width == 16) store_integer(at + 8, 8, value.high);
}

#endif

// ---- Items: whole and aligned ones move in one instruction, the others in words or bytes. ----

INLINE uint4 load_item(Address at, uint bytes) {
    if (bytes == ITEM && ((ulong)at & 15) == 0) return *(__global uint4 *)at;
    uint4 item = 0;
    if (bytes == ITEM && ((ulong)at & 3) == 0) {
        EACH(i, 4) item[i] = ((__global uint *)at)[i];
    } else {
        EACH(i, ITEM) if (i < bytes) item[i / 4] |= (uint)at[i] << i % 4 * 8;
    }
    return item;
}

INLINE void store_item(Address at, uint bytes, uint4 item) {
    if (bytes == ITEM && ((ulong)at & 15) == 0) {
        *(__global uint4 *)at = item;
    } else if (bytes == ITEM && ((ulong)at & 3) == 0) {
        EACH(i, 4) ((__global uint *)at)[i] = item[i];
    } else {
        EACH(i, ITEM) if (i < bytes) at[i] = item[i / 4] >> i % 4 * 8;
    }
}

INLINE Bits lane_of(uint4 item, const int lane) {
#if SIZE == 8
    return (ulong)item[2 * lane + 1] << 32 | item[2 * lane];
#else
    return item[lane * SIZE / 4] >> lane * SIZE % 4 * 8 & ~0u >> (32 - 8 * SIZE);
#endif
}

INLINE uint4 with_lane(uint4 item, const int lane, Bits bits) {
    item[lane * SIZE / 4] |= (uint)bits << lane * SIZE % 4 * 8;
#if SIZE == 8
    item[2 * lane + 1] = bits >> 32;
#endif
    return item;
}

// ---- Steps: two words of header, then the sources, the targets and the sources' factors. ----

#ifdef FOR_CUDA
typedef const __local ulong *Words;
#else
typedef const ulong *Words;
#endif

typedef struct {
    ulong bytes;
    uint op, flags, sources, targets, partials, width, ranks;
} Step;

INLINE Step read_step(Words words) {
    ulong packed = words[1];
    Step step = {words[0], packed & 15, packed >> 4 & 3, packed >> 6 & 31, packed >> 11 & 31,
                 packed >> 16 & 0xFFFF, packed >> 32 & 31, packed >> 37};
    return step;
}

// Fetching is apart from reading so that two loads are in flight, which a GPU needs to fill its memory bus.
INLINE uint4 fetch(Step step, uint source, Words sources, ulong at, uint bytes) {
    bool is_raw = source < step.sources && !(step.partials >> source & 1);
    return is_raw ? load_item((Address)sources[source] + at, bytes) : (uint4)0;
}

INLINE void read_values(Step step, uint source, Words sources, Words factors, ulong at, uint bytes, uint4 item,
                        Value *values) {
    if (step.partials >> source & 1) {
        Address base = (Address)sources[source] + at / SIZE * step.width;
        EACH(i, LANES) values[i] = load_partial(base + (i * SIZE < bytes ? i * step.width : 0), step.width, step.flags);
        return;
    }
    EACH(i, LANES) values[i] = widen(lane_of(item, i), step.flags);
    if (step.op == PREMUL_SUM) EACH(i, LANES) values[i] = multiply(values[i], factor_of(factors[source]));
}

INLINE void fold(Step step, Value *total, const Value *next) {
    if (step.op == SUM || step.op == AVG || step.op == PREMUL_SUM) {
        EACH(i, LANES) total[i] = add(total[i], next[i]);
    } else if (step.op == PROD) {
        EACH(i, LANES) total[i] = multiply(total[i], next[i]);
    } else if (step.op == MIN) {
        EACH(i, LANES) total[i] = least(total[i], next[i], step.flags);
    } else if (step.op == MAX) {
        EACH(i, LANES) total[i] = greatest(total[i], next[i], step.flags);
    } else {
#ifndef NOT_A_NUMBER
        EACH(i, LANES) {
            ulong a = total[i].low, b = next[i].low;
            total[i].low = step.op == AND ? a & b : step.op == OR ? a | b : a ^ b;
        }
#endif
    }
}

INLINE uint4 final_item(Step step, Value *total) {
    if (step.op == AVG) EACH(i, LANES) total[i] = divide(total[i], step.ranks, step.flags);
    uint4 item = 0;
    EACH(i, LANES) item = with_lane(item, i, narrow(total[i]));
    return item;
}

#ifdef NOT_A_NUMBER

// The sums that training spends its time in: aligned inputs to a final result, with no branch between the loads.
// Gives the first byte that it leaves to the general loop.
INLINE ulong run_plain_sum(Step step, Words sources, Words targets, ulong at, ulong end, ulong stride) {
    ulong addresses = 0;
    _Pragma("nounroll") for (uint source = 0; source < step.sources; source++) addresses |= sources[source];
    _Pragma("nounroll") for (uint target = 0; target < step.targets; target++) addresses |= targets[target];
    bool is_sum = (step.op == SUM || step.op == AVG) && step.sources > 1;
    if (!is_sum || step.partials || !(step.flags & FINAL) || addresses % ITEM || at + ITEM > end) return at;

    Address first = (Address)sources[0], second = (Address)sources[1];
    uint4 a = *(__global uint4 *)(first + at), b = *(__global uint4 *)(second + at), item;
    for (; at + ITEM <= end; at += stride) {
        Value total[LANES];
        EACH(i, LANES) total[i] = add(widen(lane_of(a, i), 0), widen(lane_of(b, i), 0));
        // The next items travel while these are rounded.
        if (at + stride + ITEM <= end) {
            a = *(__global uint4 *)(first + at + stride);
            b = *(__global uint4 *)(second + at + stride);
        }
        _Pragma("nounroll") for (uint source = 2; source < step.sources; source++) {
            item = *(__global uint4 *)((Address)sources[source] + at);
            EACH(i, LANES) total[i] = add(total[i], widen(lane_of(item, i), 0));
        }
        item = final_item(step, total);
        _Pragma("nounroll") for (uint target = 0; target < step.targets; target++)
            *(__global uint4 *)((Address)targets[target] + at) = item;
    }
    return at;
}

#endif

// Runs a step on the items from byte `at` to `end`, `stride` bytes apart.
INLINE void run_step(Step step, Words sources, Words targets, Words factors, ulong at, ulong end, ulong stride) {
#ifdef NOT_A_NUMBER
    at = run_plain_sum(step, sources, targets, at, end, stride);
#endif
    for (; at < end; at += stride) {
        uint bytes = step.bytes - at < ITEM ? step.bytes - at : ITEM;
        uint4 item = fetch(step, 0, sources, at, bytes);
#ifndef FORMAT_BYTES
        if (step.op != COPY) {
            Value total[LANES], next[LANES];
            uint4 ahead = fetch(step, 1, sources, at, bytes);
            read_values(step, 0, sources, factors, at, bytes, item, total);
            _Pragma("nounroll") for (uint source = 1; source < step.sources; source++) {
                item = ahead;
                ahead = fetch(step, source + 1, sources, at, bytes);
                read_values(step, source, sources, factors, at, bytes, item, next);
                fold(step, total, next);
            }
            if (!(step.flags & FINAL)) {
                _Pragma("nounroll") for (uint target = 0; target < step.targets; target++) {
                    Address base = (Address)targets[target] + at / SIZE * step.width;
                    EACH(i, LANES) if (i * SIZE < bytes) store_partial(base + i * step.width, step.width, total[i]);
                }
                continue;
            }
            item = final_item(step, total);
        }
#endif
        _Pragma("nounroll") for (uint target = 0; target < step.targets; target++)
            store_item((Address)targets[target] + at, bytes, item);
    }
}

#ifndef FOR_CUDA

// One step with offsets in place of addresses, since only direct arguments are sure to be resident.
// `share` is the bytes in a row that each work item takes on a CPU, and 0 on a GPU, where neighbours interleave.
typedef struct { ulong header[2], sources[OPERANDS], targets[OPERANDS], factors[OPERANDS], share; } Arguments;

#define SIXTEEN(f, x) f(x, 0) f(x, 1) f(x, 2) f(x, 3) f(x, 4) f(x, 5) f(x, 6) f(x, 7) \
    f(x, 8) f(x, 9) f(x, 10) f(x, 11) f(x, 12) f(x, 13) f(x, 14) f(x, 15)
#define PARAMETER(list, i) Address list##i,
#define RESOLVE(list, i) (ulong)list##i + given.list[i],

__kernel void combine(SIXTEEN(PARAMETER, sources) SIXTEEN(PARAMETER, targets) Arguments given) {
    ulong sources[] = {SIXTEEN(RESOLVE, sources)}, targets[] = {SIXTEEN(RESOLVE, targets)};
    Step step = read_step(given.header);
    ulong at = get_global_id(0) * (given.share ? given.share : ITEM);
    ulong end = given.share && at + given.share < step.bytes ? at + given.share : step.bytes;
    run_step(step, sources, targets, given.factors, at, end, given.share ? ITEM : get_global_size(0) * ITEM);
}

#else

#define LIST_WORDS 1040
#define LEAVE 1

// CUDA's launches are queued before their steps are known, so the host leaves lists of steps in pinned memory.
// A list is its number, its flags, and steps up to one of no bytes; `words` of it are read.
//
// Without `progress`, the whole grid runs the one list at `lists`. With it, a single block runs the ring of
// `slots` lists as the host numbers them, up to one that says LEAVE, and counts them in `progress`.
// Either way the kernel waits for nothing but its own host, and returns once `cancelled` is set.
//
// With `mirror`, a single block only copies the list there, and `cancelled` in the place of its number.
__kernel void combine(volatile __global ulong *lists, uint words, uint slots, volatile __global ulong *progress,
                      volatile __global ulong *cancelled, __global ulong *mirror) {
    __local ulong list[LIST_WORDS];
    uint thread = __nvvm_read_ptx_sreg_tid_x(), threads = __nvvm_read_ptx_sreg_ntid_x();
    ulong first = ((ulong)__nvvm_read_ptx_sreg_ctaid_x() * threads + thread) * ITEM;
    ulong stride = (ulong)__nvvm_read_ptx_sreg_nctaid_x() * threads * ITEM;
    for (ulong done = progress ? *progress : 0;;) {
        volatile __global ulong *slot = lists + (uint)done % slots * words;
        if (progress) {
            if (thread == 0) {
                while (*slot != done + 1 && !*cancelled) {}
                __nvvm_membar_sys();
            }
            __syncthreads();
        }
        for (uint word = thread; word < words; word += threads) list[word] = *(word ? slot + word : cancelled);
        if (mirror) {
            for (uint word = thread; word < words; word += threads) mirror[word] = list[word];
            return;
        }
        __syncthreads();
        if (list[0]) return;
        bool leave = list[1] & LEAVE;
        for (Words next = list + 2; *next;) {
            Step step = read_step(next);
            Words sources = next + 2, targets = sources + step.sources, factors = targets + step.targets;
            run_step(step, sources, targets, factors, first, step.bytes, stride);
            next = factors + (step.op == PREMUL_SUM ? step.sources : 0);
            if (progress) __syncthreads();
        }
        if (!progress) return;
        __nvvm_membar_sys();
        __syncthreads();
        done++;
        if (thread == 0) *progress = done;
        if (leave) return;
    }
}

#endif
