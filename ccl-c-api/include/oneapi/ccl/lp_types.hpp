// The 16-bit floats. Programs include this header by its name.
#pragma once

#include <cstdint>

namespace ccl {
inline namespace rs {
namespace detail {

// The bits of a 16-bit float. It has no arithmetic.
template <int ExponentBits> class half_bits {
public:
    constexpr half_bits(uint16_t bits = 0) : bits_(bits) {}
    uint16_t get_data() const { return bits_; }
    friend bool operator==(half_bits left, half_bits right) { return left.bits_ == right.bits_; }
    friend bool operator!=(half_bits left, half_bits right) { return left.bits_ != right.bits_; }

private:
    uint16_t bits_;
};

} // namespace detail

using float16 = detail::half_bits<5>;
using bfloat16 = detail::half_bits<8>;

} // namespace rs
} // namespace ccl
