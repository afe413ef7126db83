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

// It marks the address of an operand that is a message.
#define IS_MESSAGE (1ul << 63)

#define HAS_FAILED (*(volatile __local uint *)&shared->has_failed)

// An item takes two of these.
typedef volatile __global ulong2 *Packets;

// What a thread does now and then while it waits for a peer. Says whether to wait on.
INLINE bool report_wait(CONTEXT, uint operand, bool receives) {
    if (receives) await_slot(launch, shared, operand, CACHED(operand + OPERAND_OWN), true, 1);
    shared->has_waited = 1;
    break_silence(launch);
    SHARED_WORD(launch.status + STATUS_WAITING) = low(CACHED(operand + OPERAND_PEER)) + 1;
    if (load_acquire(launch.host + HOST_CANCELLED) || SHARED_WORD(launch.poisoned)) shared->has_failed = 1;
    return !HAS_FAILED;
}

// Finds an operand's address. A message that is to be sent waits for room, takes its number and is announced.
// For one that is to be received, `partials` keeps the operand.
INLINE void resolve_packets(CONTEXT, uint operand, uint index, bool receives) {
    uint kind = CACHED(operand + OPERAND_KIND) & 255;
    ulong address = base_of(launch, kind, CACHED(operand + OPERAND_BASE));
    shared->partials[index] = kind == FIFO && receives ? operand : 0;
    if (kind == FIFO) {
        // Only earlier kernels have written the count, and a credit that is out of date is read again.
        ulong fifo = CACHED(operand + OPERAND_OWN);
        uint number = *(__global uint *)(fifo + (receives ? FIFO_RECEIVED : FIFO_SENT));
        uint credit = *(__global uint *)(fifo + FIFO_CREDIT);
        bool sends = !receives && !shared->has_failed;
        LOOP for (uint poll = 1; RARELY(sends && number - credit >= SLOTS); poll++) {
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
        address += IS_MESSAGE + number % PACKET_SLOTS * CACHED(operand + OPERAND_STRIDE);
    }
    shared->addresses[index] = address;
}

// Resolves the operands of all steps side by side, and gives their count.
INLINE uint resolve_all(CONTEXT, uint first_step, uint end) {
    uint total = 0;
    LOOP for (uint index = thread_index();; index += thread_count()) {
        uint operand = 0;
        bool is_source = false;
        total = 0;
        LOOP for (uint step = first_step; step < end;) {
            uint counts = CACHED(step + STEP_COUNTS), operands = (counts & 0xFFFF) + (counts >> 16);
            if (index - total < operands) {
                operand = OPERAND(index - total);
                is_source = index - total < (counts & 0xFFFF);
            }
            total += operands;
            step = OPERAND(operands);
        }
        if (operand) resolve_packets(launch, shared, operand, index, is_source);
        if (index + thread_count() >= total) return total;
    }
}

INLINE void send_item(Launch launch, Packets packets, uint4 item) {
    ulong flag = (launch.digest | 1) << 32;
    packets[0] = (ulong2)(flag | item.x, flag | item.y);
    packets[1] = (ulong2)(flag | item.z, flag | item.w);
}

// It clears `is_sound` if the call has failed meanwhile.
INLINE uint4 receive_item(CONTEXT, uint operand, Packets packets, bool *is_sound) {
    uint flag = low(launch.digest) | 1;
    ulong2 first, second;
    LOOP for (uint poll = 1;; poll++) {
        first = packets[0];
        second = packets[1];
        if (high(first.x) == flag && high(first.y) == flag && high(second.x) == flag && high(second.y) == flag) break;
        if (RARELY(poll % POLLS == 0) && !report_wait(launch, shared, operand, true)) {
            *is_sound = false;
            break;
        }
        between_polls();
        flush_caches();
    }
    packets[0] = 0;
    packets[1] = 0;
    return (uint4)(low(first.x), low(first.y), low(second.x), low(second.y));
}

// Runs a step, whose operands have the indices from `first` on, on the item at byte `at`. Says whether it could.
INLINE bool run_packet_item(CONTEXT, Step work, uint step, uint first, uint at) {
    uint bytes = work.bytes - at < ITEM ? work.bytes - at : ITEM;
    bool is_sound = true;
    uint4 item = 0;
#ifndef FORMAT_BYTES
    Value total[LANES], next[LANES];
#endif
    LOOP for (uint source = 0; source < work.sources && is_sound; source++) {
        ulong address = shared->addresses[first + source] + at;
        Packets packets = (Packets)(address - IS_MESSAGE + at);
        if (address & IS_MESSAGE) item = receive_item(launch, shared, OPERAND(source), packets, &is_sound);
        else item = load_item((Address)address, bytes);
#ifndef FORMAT_BYTES
        EACH(i, LANES) next[i] = widen(lane_of(item, i), work.flags);
        if (source > 0) accumulate(work, total, next);
        else EACH(i, LANES) total[i] = next[i];
#endif
    }
    if (RARELY(!is_sound)) return false;
#ifndef FORMAT_BYTES
    if (work.op != COPY) item = final_item(work, total);
#endif
    LOOP for (uint target = 0; target < work.targets; target++) {
        ulong address = shared->addresses[first + work.sources + target] + at;
        if (address & IS_MESSAGE) send_item(launch, (Packets)(address - IS_MESSAGE + at), item);
        else store_item((Address)address, bytes, item);
    }
    return true;
}

// A thread has the same item of every block, so the steps need no barrier between them, even in place.
// Gives the count of operands.
INLINE uint run_packet_steps(CONTEXT) {
    ulong steps = CACHED(PROGRAM_HEADER + SEQUENCE_STEPS);
    uint operands = resolve_all(launch, shared, low(steps), high(steps));
    block_barrier();

    bool is_sound = !shared->has_failed;
    LOOP for (uint step = low(steps), first = 0; step < high(steps) && is_sound;) {
        ulong counts = CACHED(step + STEP_COUNTS);
        uint sources = counts & 0xFFFF, targets = counts >> 16 & 0xFFFF, bytes = CACHED(step + STEP_BYTES);
        Step work = step_of(high(counts) & IS_COPY ? COPY : launch.arithmetic, 0, bytes, sources, targets, true);
        // An empty message is one item too, for its flags.
        LOOP for (uint at = thread_index() * ITEM; (at < bytes || at == 0) && is_sound; at += thread_count() * ITEM)
            is_sound = run_packet_item(launch, shared, work, step, first, at);
        flush_caches();
        first += sources + targets;
        step = OPERAND(sources + targets);
    }
    return operands;
}

#ifdef NOT_A_NUMBER

// The sum that inference spends its time in, at a third of the instructions: the two steps of a one-shot allreduce,
// on whole and aligned items. Each has an operand for every rank, and the second also has the output.
INLINE uint sum_packets(CONTEXT, uint step, uint bytes) {
    uint ranks = launch.arithmetic >> 32, at = thread_index() * ITEM;
    uint4 own = 0;
    if (at < bytes) own = *(__global uint4 *)(launch.input + at);
    EACH_OF(index, 2 * ranks)
        resolve_packets(launch, shared, OPERAND(index) + (index < ranks ? 0 : STEP_HEADER), index, index >= ranks);
    block_barrier();

    Step work = step_of(launch.arithmetic, 0, bytes, ranks, 1, true);
    bool is_sound = !shared->has_failed;
    LOOP while (at < bytes && is_sound) {
        LOOP for (uint index = 1; index < ranks; index++)
            send_item(launch, (Packets)(shared->addresses[index] - IS_MESSAGE + 2 * at), own);
        flush_caches();
        Value total[LANES];
        LOOP for (uint index = ranks; index < 2 * ranks && is_sound; index++) {
            ulong address = shared->addresses[index];
            uint4 item = own;
            Packets packets = (Packets)(address - IS_MESSAGE + 2 * at);
            if (address & IS_MESSAGE) item = receive_item(launch, shared, OPERAND(index) + STEP_HEADER, packets, &is_sound);
            EACH(i, LANES) {
                Value value = widen(lane_of(item, i), 0);
                total[i] = index == ranks ? value : add(total[i], value);
            }
        }
        *(__global uint4 *)(launch.output + at) = final_item(work, total);
        at += thread_count() * ITEM;
        if (RARELY(at < bytes)) own = *(__global uint4 *)(launch.input + at);
    }
    return 2 * ranks;
}

#endif

INLINE uint run_packets(CONTEXT) {
    uint operands;
#ifdef NOT_A_NUMBER
    uint step = PROGRAM_HEADER + SEQUENCE_WORDS, bytes = CACHED(step + STEP_BYTES);
    if (launch.flags & IS_ONE_SHOT_SUM && (launch.input | launch.output | bytes) % ITEM == 0)
        operands = sum_packets(launch, shared, step, bytes);
    else
#endif
        operands = run_packet_steps(launch, shared);
    block_barrier();
    if (RARELY(shared->has_failed)) return FAILED;

    EACH_OF(index, operands) {
        uint operand = shared->partials[index];
        if (!operand) continue;
        SHARED_WORD(CACHED(operand + OPERAND_OWN) + FIFO_RECEIVED) = shared->numbers[index] + 1;
        SHARED_WORD(CACHED(operand + OPERAND_THEIRS) + FIFO_CREDIT) = shared->numbers[index] + 1;
    }
    return DONE;
}
