// Element formats: how each is widened, combined and narrowed, with the bits of the host's kernels.
//
// The kernels are compiled once for each format, named by -DFORMAT_F32 and so on. They call no library function,
// so that plain clang turns them into PTX. After a change in this folder, run `cargo xtask kernels`.

#pragma OPENCL FP_CONTRACT OFF

#define INLINE static inline __attribute__((always_inline))
#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)
#define LOOP _Pragma("nounroll")

// An item is the 16 bytes that one work item takes from each source at a time.
#define ITEM 16
#define LANES (ITEM / SIZE)

enum { SUM, PROD, MIN, MAX, AVG, PREMUL_SUM, AND, OR, XOR, COPY };
enum { SIGNED = 1, FINAL = 2, WRAPS = 4 };

typedef __global uchar *Address;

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
#if SIZE == 1
typedef uint Low;
typedef int SignedLow;
#else
typedef ulong Low;
typedef long SignedLow;
#endif
typedef struct { Low low, high; } Value;

INLINE Value extend(ulong bits, uint width, uint flags) {
    uint spare = 8 * (sizeof(Low) - width);
    Value value = {bits, 0};
    if (flags & SIGNED) {
        value.low = (SignedLow)(value.low << spare) >> spare;
        value.high = -((SignedLow)value.low < 0);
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
    if (flags & WRAPS) sum = widen(narrow(sum), flags);
    bool negative = (SignedLow)(SIZE == 8 ? sum.high : sum.low) < 0;
    Low low = negative ? -sum.low : sum.low, quotient = low / ranks;
    if (SIZE == 8) {
        ulong high = negative ? ~sum.high + (low == 0) : sum.high, upper = high << 32 | (ulong)low >> 32;
        ulong digit = upper / ranks;
        quotient = digit << 32 | ((upper - digit * ranks) << 32 | (uint)low) / ranks;
    }
    return factor_of(negative ? -quotient : quotient);
}

INLINE bool below(Value a, Value b, uint flags) { return flags & SIGNED ? (SignedLow)a.low < (SignedLow)b.low : a.low < b.low; }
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
