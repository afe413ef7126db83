// The path of small collectives, on one block. It follows the definitions in program.cl.
//
// Data travels in packets of 8 bytes, which arrive whole: 4 bytes of data, and the call's stamp as a flag. So neither
// end needs a fence, and no data of another call is ever used. A message still takes its number in the FIFO's first
// channel, and sets that flag, by which a rank that is in another call is found.
//
// The receiver clears each packet that it has read. A call has one message on each edge, and there are twice as many
// slots as may be in flight. So a slot is written again only after the kernel that cleared it has ended.

#define PACKET_SLOTS (2 * SLOTS)

// The whole program is in shared memory.
#define CACHED(index) shared->program[index]

// An item takes two of these.
typedef volatile __global ulong2 *Packets;

INLINE uint packet_flag(Launch launch) { return low(launch.digest) | 1; }

// What a thread does now and then while it waits for a peer. Says whether to wait on.
INLINE bool report_wait(CONTEXT, uint operand, bool receives) {
    if (receives) await_slot(launch, shared, operand, WORD(operand + OPERAND_OWN), true, 1);
    shared->has_waited = 1;
    break_silence(launch);
    SHARED_WORD(launch.status + STATUS_WAITING) = low(WORD(operand + OPERAND_PEER)) + 1;
    if (load_acquire(launch.host + HOST_CANCELLED) || SHARED_WORD(launch.poisoned)) shared->has_failed = 1;
    return !*(volatile __local uint *)&shared->has_failed;
}

// Finds the operand that has this index among those of all steps, or gives 0.
INLINE uint find_operand(CONTEXT, uint index, bool *is_source) {
    ulong steps = CACHED(PROGRAM_HEADER + SEQUENCE_STEPS);
    LOOP for (uint step = low(steps); step < high(steps);) {
        uint counts = CACHED(step + STEP_COUNTS), operands = (counts & 0xFFFF) + (counts >> 16);
        *is_source = index < (counts & 0xFFFF);
        if (index < operands) return OPERAND(index);
        index -= operands;
        step = OPERAND(operands);
    }
    return 0;
}

#define EACH_OPERAND \
    LOOP for (uint index = thread_index(), operand; (operand = find_operand(launch, shared, index, &is_source)); \
              index += thread_count())

// Finds an operand's address. A message that is to be sent waits for room, takes its number and is announced.
INLINE void resolve_packets(CONTEXT, uint operand, uint index, bool receives) {
    uint kind = CACHED(operand + OPERAND_KIND) & 255;
    ulong address = base_of(launch, kind, CACHED(operand + OPERAND_BASE));
    if (kind == FIFO) {
        ulong fifo = CACHED(operand + OPERAND_OWN);
        uint number = SHARED_WORD(fifo + (receives ? FIFO_RECEIVED : FIFO_SENT));
        uint credit = SHARED_WORD(fifo + FIFO_CREDIT);
        bool sends = !receives && !shared->has_failed;
        LOOP for (uint poll = 1; sends && number - credit >= SLOTS; poll++) {
            if (poll % POLLS == 0) sends = report_wait(launch, shared, operand, false);
            between_polls();
            credit = load_acquire(fifo + FIFO_CREDIT);
        }
        if (sends) {
            ulong flag = CACHED(operand + OPERAND_THEIRS) + FIFO_FLAGS + number % SLOTS * 8;
            SHARED_WORD(flag) = (ulong)low(launch.digest) << 32 | (number + 1);
            SHARED_WORD(fifo + FIFO_SENT) = number + 1;
        }
        shared->numbers[index] = number;
        address += number % PACKET_SLOTS * CACHED(operand + OPERAND_STRIDE);
    }
    shared->addresses[index] = address;
    shared->partials[index] = kind == FIFO;
}

INLINE void send_item(Launch launch, Packets packets, uint4 item) {
    ulong flag = (ulong)packet_flag(launch) << 32;
    packets[0] = (ulong2)(flag | item.x, flag | item.y);
    packets[1] = (ulong2)(flag | item.z, flag | item.w);
}

INLINE uint4 receive_item(CONTEXT, uint operand, Packets packets) {
    uint flag = packet_flag(launch);
    ulong2 first, second;
    LOOP for (uint poll = 1;; poll++) {
        first = packets[0];
        second = packets[1];
        if (high(first.x) == flag && high(first.y) == flag && high(second.x) == flag && high(second.y) == flag) break;
        if (poll % POLLS == 0 && !report_wait(launch, shared, operand, true)) break;
        between_polls();
        flush_caches();
    }
    packets[0] = 0;
    packets[1] = 0;
    return (uint4)(low(first.x), low(first.y), low(second.x), low(second.y));
}

// Runs a step on the item at byte `at`. Here `partials` says which operands are messages, from index `first`.
INLINE void run_packet_item(CONTEXT, Step work, uint step, uint first, uint at) {
    uint bytes = work.bytes - at < ITEM ? work.bytes - at : ITEM;
    uint4 item = 0;
#ifndef FORMAT_BYTES
    Value total[LANES], next[LANES];
#endif
    LOOP for (uint source = 0; source < work.sources; source++) {
        ulong address = shared->addresses[first + source];
        if (shared->partials[first + source]) item = receive_item(launch, shared, OPERAND(source), (Packets)(address + 2 * at));
        else item = load_item((Address)address + at, bytes);
#ifndef FORMAT_BYTES
        if (work.op == COPY) continue;
        EACH(i, LANES) next[i] = widen(lane_of(item, i), work.flags);
        if (source > 0) accumulate(work, total, next);
        else EACH(i, LANES) total[i] = next[i];
#endif
    }
#ifndef FORMAT_BYTES
    if (work.op != COPY) item = final_item(work, total);
#endif
    if (*(volatile __local uint *)&shared->has_failed) return;
    LOOP for (uint target = first + work.sources; target < first + work.sources + work.targets; target++) {
        ulong address = shared->addresses[target];
        if (shared->partials[target]) send_item(launch, (Packets)(address + 2 * at), item);
        else store_item((Address)address + at, bytes, item);
    }
}

// A thread has the same item of every block, so the steps need no barrier between them, even in place.
INLINE uint run_packets(CONTEXT) {
    bool is_source;
    EACH_OPERAND resolve_packets(launch, shared, operand, index, is_source);
    block_barrier();

    ulong steps = CACHED(PROGRAM_HEADER + SEQUENCE_STEPS);
    LOOP for (uint step = low(steps), first = 0; step < high(steps) && !*(volatile __local uint *)&shared->has_failed;) {
        ulong counts = CACHED(step + STEP_COUNTS);
        uint sources = counts & 0xFFFF, targets = counts >> 16 & 0xFFFF;
        ulong arithmetic = high(counts) & IS_COPY ? COPY : launch.arithmetic;
        Step work = step_of(arithmetic, 0, CACHED(step + STEP_BYTES), sources, targets, true);
        // An empty message is one item too, for its flags.
        uint items = work.bytes ? (work.bytes + ITEM - 1) / ITEM : 1;
        EACH_OF(item, items) run_packet_item(launch, shared, work, step, first, item * ITEM);
        flush_caches();
        first += sources + targets;
        step = OPERAND(sources + targets);
    }
    block_barrier();

    EACH_OPERAND {
        if (!is_source || !shared->partials[index] || shared->has_failed) continue;
        SHARED_WORD(CACHED(operand + OPERAND_OWN) + FIFO_RECEIVED) = shared->numbers[index] + 1;
        SHARED_WORD(CACHED(operand + OPERAND_THEIRS) + FIFO_CREDIT) = shared->numbers[index] + 1;
    }
    return shared->has_failed ? FAILED : DONE;
}
