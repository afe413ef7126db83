// A reduction_fn as an operator of ccl_rs.h.
#pragma once

#include "communicator.hpp"

#include <algorithm>

namespace ccl {
inline namespace rs {
namespace detail {

// A reduction_fn is told where its piece lies, which a fold of ccl_rs.h is not. So its elements travel in blocks
// that carry their place, each block as one opaque element.
struct custom_reduction {
    struct place {
        uint64_t offset, count;
    };
    enum : size_t { most_bytes = 1024 - sizeof(place) };

    reduction_fn function;
    datatype dtype;
    std::string match_id;
    callback_guard &guarded;
    size_t width, count;
    ccl_rs_op op;

    ~custom_reduction() {
        if (op != CCL_RS_SUM) ccl_rs_op_destroy(op);
    }

    size_t per_block() const { return std::max<size_t>(1, std::min(count, most_bytes / width)); }
    size_t blocks() const { return (count + per_block() - 1) / per_block(); }
    size_t block_bytes() const { return sizeof(place) + (per_block() * width + 15) / 16 * 16; }

    void pack(const char *elements, size_t part_count, char *block) const {
        for (size_t part = 0; part < part_count; part++)
            for (size_t first = 0; first < count; first += per_block(), block += block_bytes()) {
                const place where = {(part * count + first) * width, std::min(per_block(), count - first)};
                std::memcpy(block, &where, sizeof where);
                std::memcpy(block + sizeof where, elements + where.offset, where.count * width);
            }
    }

    void unpack(const char *block, char *elements) const {
        for (size_t first = 0; first < count; first += per_block(), block += block_bytes())
            std::memcpy(elements + first * width, block + sizeof(place), std::min(per_block(), count - first) * width);
    }

    static int fold(void *context, void *totals, const void *nexts, size_t block_count) {
        auto &self = *static_cast<custom_reduction *>(context);
        return self.guarded([&] {
            for (size_t at = 0; at < block_count * self.block_bytes(); at += self.block_bytes()) {
                char *total = static_cast<char *>(totals) + at;
                const char *next = static_cast<const char *>(nexts) + at;
                if (std::memcmp(total, next, sizeof(place))) throw exception("the ranks' counts differ");
                const auto where = load<place>(total);
                const fn_context piece = {self.match_id.c_str(), where.offset};
                size_t out_count = where.count;
                self.function(next + sizeof where, where.count, total + sizeof where, &out_count, self.dtype, &piece);
            }
        });
    }
};

} // namespace detail
} // namespace rs
} // namespace ccl
