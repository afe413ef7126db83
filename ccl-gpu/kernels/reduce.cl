// One step on memory: reduces its sources from the left, and writes the result to every target.
//
// It follows formats.cl. The kernel defines `Words`, a pointer to its lists of addresses, and IN_FLIGHT, the loads
// that a work item issues before it uses the first.

// Whole and aligned items move in one instruction, the others in words or bytes.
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

typedef struct {
    ulong bytes, factor;
    uint op, flags, sources, targets, width, ranks;
} Step;

// `arithmetic` is from `Arithmetic::word` in src/kernel.rs.
INLINE Step step_of(ulong arithmetic, ulong factor, ulong bytes, uint sources, uint targets, bool is_final) {
    Step step;
    step.bytes = bytes;
    step.factor = factor;
    step.op = arithmetic & 15;
    step.flags = (arithmetic >> 4 & 1 ? SIGNED : 0) | (arithmetic >> 5 & 1 ? WRAPS : 0) | (is_final ? FINAL : 0);
    step.width = arithmetic >> 8 & 31;
    step.ranks = arithmetic >> 32;
    step.sources = sources;
    step.targets = targets;
    return step;
}

// Fetching is apart from reading so that two loads are in flight, which a GPU needs to fill its memory bus.
INLINE uint4 fetch(Step step, uint source, Words sources, Words partials, ulong at, uint bytes) {
    bool is_raw = source < step.sources && !partials[source];
    return is_raw ? load_item((Address)sources[source] + at, bytes) : (uint4)0;
}

INLINE void read_values(Step step, uint source, Words sources, Words partials, ulong at, uint bytes, uint4 item,
                        Value *values) {
    if (partials[source]) {
        Address base = (Address)sources[source] + at / SIZE * step.width;
        EACH(i, LANES) values[i] = load_partial(base + (i * SIZE < bytes ? i * step.width : 0), step.width, step.flags);
        return;
    }
    EACH(i, LANES) values[i] = widen(lane_of(item, i), step.flags);
    if (step.op == PREMUL_SUM) EACH(i, LANES) values[i] = multiply(values[i], factor_of(step.factor));
}

INLINE void accumulate(Step step, Value *total, const Value *next) {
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

// Whether all operands are aligned to an item, and none is partial.
INLINE bool is_plain(Step step, Words sources, Words targets, Words partials) {
    ulong faults = 0;
    LOOP for (uint source = 0; source < step.sources; source++) faults |= sources[source] | partials[source];
    LOOP for (uint target = 0; target < step.targets; target++) faults |= targets[target];
    return faults % ITEM == 0;
}

// The index of a work item's i-th item from `at` on, if it lies before `items`.
#define EACH_ITEM(i, n) EACH(i, n) if (at + i * stride < items)
#define ITEM_OF(address, i) ((__global uint4 *)(address))[at + i * stride]

// The next two loops count in whole items, and have no branch on data between their loads.
INLINE void copy_items(Step step, Words sources, Words targets, ulong at, ulong items, ulong stride) {
    for (; at < items; at += IN_FLIGHT * stride) {
        uint4 loaded[IN_FLIGHT];
        EACH_ITEM(i, IN_FLIGHT) loaded[i] = ITEM_OF(sources[0], i);
        LOOP for (uint target = 0; target < step.targets; target++) {
            ulong address = targets[target];
            EACH_ITEM(i, IN_FLIGHT) ITEM_OF(address, i) = loaded[i];
        }
    }
}

#ifdef NOT_A_NUMBER

#define SUMMED (SIZE == 1 ? 1 : IN_FLIGHT / 2)

// The sums that training spends its time in.
INLINE void sum_items(Step step, Words sources, Words targets, ulong at, ulong items, ulong stride) {
    for (; at < items; at += SUMMED * stride) {
        uint4 first[SUMMED], next[SUMMED];
        Value total[SUMMED][LANES];
        EACH(i, SUMMED) first[i] = next[i] = 0;
        EACH_ITEM(i, SUMMED) first[i] = ITEM_OF(sources[0], i);
        EACH_ITEM(i, SUMMED) next[i] = ITEM_OF(sources[1], i);
        EACH(i, SUMMED) EACH(lane, LANES) total[i][lane] = widen(lane_of(first[i], lane), 0);
        LOOP for (uint source = 2; source <= step.sources; source++) {
            if (source < step.sources) EACH_ITEM(i, SUMMED) first[i] = ITEM_OF(sources[source], i);
            EACH(i, SUMMED) EACH(lane, LANES) total[i][lane] = add(total[i][lane], widen(lane_of(next[i], lane), 0));
            EACH(i, SUMMED) next[i] = first[i];
        }
        EACH(i, SUMMED) first[i] = final_item(step, total[i]);
        LOOP for (uint target = 0; target < step.targets; target++) {
            ulong address = targets[target];
            EACH_ITEM(i, SUMMED) ITEM_OF(address, i) = first[i];
        }
    }
}

#endif

// Any operator, form and alignment, on the items from byte `at` to `end`, `stride` bytes apart.
INLINE void reduce_bytes(Step step, Words sources, Words targets, Words partials, ulong at, ulong end, ulong stride) {
    for (; at < end; at += stride) {
        uint bytes = step.bytes - at < ITEM ? step.bytes - at : ITEM;
        uint4 item = fetch(step, 0, sources, partials, at, bytes);
#ifndef FORMAT_BYTES
        if (step.op != COPY) {
            Value total[LANES], next[LANES];
            uint4 ahead = fetch(step, 1, sources, partials, at, bytes);
            read_values(step, 0, sources, partials, at, bytes, item, total);
            LOOP for (uint source = 1; source < step.sources; source++) {
                item = ahead;
                ahead = fetch(step, source + 1, sources, partials, at, bytes);
                read_values(step, source, sources, partials, at, bytes, item, next);
                accumulate(step, total, next);
            }
            if (!(step.flags & FINAL)) {
                LOOP for (uint target = 0; target < step.targets; target++) {
                    Address base = (Address)targets[target] + at / SIZE * step.width;
                    EACH(i, LANES) if (i * SIZE < bytes) store_partial(base + i * step.width, step.width, total[i]);
                }
                continue;
            }
            item = final_item(step, total);
        }
#endif
        LOOP for (uint target = 0; target < step.targets; target++)
            store_item((Address)targets[target] + at, bytes, item);
    }
}

// Runs a step on the items from number `at` up to byte `end`, `stride` items apart.
INLINE void run_step(Step step, Words sources, Words targets, Words partials, ulong at, ulong end, ulong stride) {
    ulong items = end / ITEM;
    bool is_fast = is_plain(step, sources, targets, partials);
    if (is_fast && step.op == COPY) {
        copy_items(step, sources, targets, at, items, stride);
#ifdef NOT_A_NUMBER
    } else if (is_fast && (step.op == SUM || step.op == AVG) && step.sources > 1 && step.flags & FINAL) {
        sum_items(step, sources, targets, at, items, stride);
#endif
    } else {
        is_fast = false;
    }
    // After a fast loop only a part of an item can be left, which the first work item takes.
    if (is_fast && end % ITEM == 0) return;
    if (is_fast) at = at % stride == 0 && at <= items ? items : end;
    reduce_bytes(step, sources, targets, partials, at * ITEM, end, stride * ITEM);
}
