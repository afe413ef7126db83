// The kernel of CUDA and Level Zero: it runs one rank's program for a call, on the caller's own queue.
// src/program writes the programs, and describes their words.
//
// A block is a channel: it has FIFOs of its own with each peer, and runs the program on every n-th chunk. Blocks
// never wait for each other. The kernel writes to peers and reads only its own memory, so no read crosses a link
// between devices. Every wait also watches the word by which the host cancels it.

#include "formats.cl"
#ifndef PLATFORM
#define PLATFORM "platform.cl"
#endif
#include PLATFORM

typedef const __local ulong *Words;

#include "reduce.cl"

#define MAX_OPERANDS 512
#define CACHED_WORDS 1024
#define SLOTS 4
#define DOORBELLS 4
#define FIFO_BYTES 256

// Polls of one flag before the block looks at the host's words, and passes over several sequences before it does.
#define POLLS 1024
#define PASSES 64

// The words of a program, a sequence, a step and an operand.
enum { PROGRAM_ID, PROGRAM_SEQUENCES, PROGRAM_OUTPUTS, PROGRAM_HEADER };
enum { SEQUENCE_STEPS, SEQUENCE_ROUNDS, SEQUENCE_WORDS };
enum { STEP_BYTES, STEP_CHUNKS, STEP_CHANNELS, STEP_COUNTS, STEP_HEADER };
enum { OPERAND_KIND, OPERAND_BASE, OPERAND_STRIDE, OPERAND_OWN, OPERAND_THEIRS, OPERAND_LENGTH, OPERAND_PEER,
       OPERAND_DOORBELLS, OPERAND_WORDS };

enum { INPUT, OUTPUT, BUFFER, SCRATCH, INPUT_OF, OUTPUT_OF, FIFO, RING, COUNTER };
enum { IS_COPY = 1, IS_FINAL = 2, WAITS = 4, SIGNALS = 8 };
enum { RESUMES = 1, SUSPENDS = 2, CONTINUES = 4, HOLDS = 8, ANNOUNCES = 16, IS_REPLAY = 32, FAILS = 64, IS_QUIET = 128,
       TESTS = 256, HAS_PACKETS = 512, IS_ONE_SHOT_SUM = 1024 };

// Offsets in one end of a FIFO, in a call's status, and in the host's words.
enum { FIFO_FLAGS = 0, FIFO_LENGTHS = 32, FIFO_CREDIT = 64, FIFO_SENT = 128, FIFO_RECEIVED = 136 };
enum { STATUS_FINISHED = 0, STATUS_FAILED = 8, STATUS_ENTERED = 16, STATUS_WAITING = 24, STATUS_REFUSED = 32,
       STATUS_THEIR_LENGTH = 40, STATUS_OWN_LENGTH = 48, STATUS_STAMPS = 56, STATUS_REPLAYED = 64, STATUS_MISSED = 80 };
enum { HOST_CANCELLED = 0, HOST_RELEASED = 8, HOST_HOLDING = 16 };

// Where one rank works for all that share its GPU: each rank's entry on the device, and its flags on the host.
enum { ENTRY_INPUT = 0, ENTRY_OUTPUT = 8, ENTRY_STAMP = 16 };
enum { FLAG_READY = 0, FLAG_DONE = 8, FLAG_BUSY = 16, FLAGS_BYTES = 64 };
#define IS_BOUNCED (1ul << 62)

// How a step, a sequence or a block ends. The last two are also what a block adds to its launch's counter.
enum { DONE = 0, BLOCKED = 1 << 10, FAILED = 1 << 20 };
#define FINISHED_CURSOR (~0ul)

typedef struct {
    ulong program, mirror, words, id, cursors;
    ulong input, output, digest, arithmetic, factor, factor_at;
    ulong status, counter, number, host, poisoned, doorbell, after, flags, polls;
    ulong rank_flags, ranks, round, round_offset;
} Launch;

typedef struct {
    ulong program[CACHED_WORDS];
    // For each operand of the step in hand.
    ulong addresses[MAX_OPERANDS], partials[MAX_OPERANDS];
    uint numbers[MAX_OPERANDS];
    // Any thread may set these before a barrier.
    uint awaited, has_failed, has_waited;
    uint total;
} Shared;

#define CONTEXT Launch launch, __local Shared *shared
#define SHARED_HALF(address) (*(volatile __global uint *)(address))
#define WORD(index) (launch.words <= CACHED_WORDS ? shared->program[index] : ((__global ulong *)launch.mirror)[index])
#define ENTRY_OF(rank) WORD(launch.words - launch.ranks + (rank))
#define OPERAND(index) (step + STEP_HEADER + (index) * OPERAND_WORDS)
#define EACH_OF(i, n) LOOP for (uint i = thread_index(); i < (n); i += thread_count())

INLINE uint low(ulong word) { return (uint)word; }
INLINE uint high(ulong word) { return word >> 32; }

// The host writes a program to pinned memory. Its first launch copies it to the device, for those that follow.
INLINE void load_program(CONTEXT) {
    __global ulong *mirror = (__global ulong *)launch.mirror;
    uint cached = launch.words <= CACHED_WORDS ? launch.words : 1;
    ulong poisoned = *(__global ulong *)launch.poisoned;
    EACH_OF(word, cached) shared->program[word] = mirror[word];
    if (thread_index() == 0) {
        shared->awaited = 0;
        shared->has_waited = 0;
        shared->has_failed = launch.flags & FAILS || poisoned;
    }
    block_barrier();
    if (RARELY(shared->program[PROGRAM_ID] != launch.id)) {
        EACH_OF(word, launch.words) if (word != PROGRAM_ID) {
            mirror[word] = SHARED_WORD(launch.program + 8 * word);
            if (word < cached) shared->program[word] = mirror[word];
        }
    }
    block_barrier();
}

INLINE ulong own_factor(Launch launch) {
#if defined NOT_A_NUMBER
    if (launch.factor_at) return bits_of(widen(lane_of(load_item((Address)launch.factor_at, SIZE), 0), 0));
#elif !defined FORMAT_BYTES
    if (launch.factor_at) return lane_of(load_item((Address)launch.factor_at, SIZE), 0);
#endif
    return launch.factor;
}

INLINE void break_silence(Launch launch) {
    if (!(launch.flags & IS_QUIET)) return;
    SHARED_HALF(launch.counter + 4) = 1;
    SHARED_WORD(launch.status + STATUS_ENTERED) = launch.number;
}

INLINE ulong base_of(Launch launch, uint kind, ulong base) {
    return base + (kind == INPUT ? launch.input : kind == OUTPUT ? launch.output : 0);
}

INLINE bool is_counter(CONTEXT, uint operand) { return (WORD(operand + OPERAND_KIND) & 255) == COUNTER; }

// Waits a little for a message or for room, and gives the message's number. A message of another call is refused.
INLINE uint await_slot(CONTEXT, uint operand, ulong fifo, bool receives, uint polls) {
    uint number = SHARED_WORD(fifo + (receives ? FIFO_RECEIVED : FIFO_SENT));
    ulong peer = WORD(operand + OPERAND_PEER);
    bool counts = is_counter(launch, shared, operand);
    ulong address = fifo + (receives ? FIFO_FLAGS + (counts ? 0 : number % SLOTS * 8) : FIFO_CREDIT), flag;
    bool is_ready = false;
    LOOP for (uint poll = 0; poll < polls && !is_ready; poll++) {
        flag = load_acquire(address);
        if (counts) is_ready = !receives || low(flag) != number;
        else is_ready = receives ? low(flag) == number + 1 : number - low(flag) < SLOTS;
        if (!is_ready) between_polls();
    }
    uint stamp = low(launch.digest) ^ high(peer);
    if (!is_ready) {
        shared->awaited = low(peer) + 1;
    } else if (receives && high(flag) != stamp) {
        // Only the first to be refused tells the host, so that its words belong together.
        if (fetch_add(launch.poisoned, 1) == 0) {
            break_silence(launch);
            SHARED_WORD(launch.status + STATUS_THEIR_LENGTH) = SHARED_WORD(address + FIFO_LENGTHS);
            SHARED_WORD(launch.status + STATUS_OWN_LENGTH) = WORD(operand + OPERAND_LENGTH);
            SHARED_WORD(launch.status + STATUS_STAMPS) = (ulong)high(flag) << 32 | stamp;
            system_fence();
            SHARED_WORD(launch.status + STATUS_REFUSED) = low(peer) + 1;
        }
        shared->has_failed = 1;
    }
    return number;
}

// Finds the address of a step's operand. `turn` counts the chunks that this channel has had.
INLINE void resolve(CONTEXT, uint operand, uint index, bool receives, uint flags, uint channel, uint turn, ulong chunk,
                    uint polls) {
    ulong description = WORD(operand + OPERAND_KIND), position = chunk;
    uint kind = description & 255;
    if (kind == SCRATCH) position = channel * high(description) + turn % high(description);
    if (kind >= FIFO) {
        ulong fifo = WORD(operand + OPERAND_OWN) + channel * FIFO_BYTES;
        if (flags & WAITS) shared->numbers[index] = await_slot(launch, shared, operand, fifo, receives, polls);
        position = channel * SLOTS + (kind == RING ? (uint)chunk : shared->numbers[index]) % SLOTS;
    }
    ulong base = base_of(launch, kind, WORD(operand + OPERAND_BASE));
    if (kind == INPUT_OF || kind == OUTPUT_OF) {
        // `base` is a rank. A bounce buffer holds one round, and the rank's own buffer all of them.
        ulong entry = ENTRY_OF(base) + (kind == INPUT_OF ? ENTRY_INPUT : ENTRY_OUTPUT);
        ulong start = base ? SHARED_WORD(entry) : kind == INPUT_OF ? launch.input : launch.output;
        if (start & IS_BOUNCED) base = start - IS_BOUNCED + WORD(operand + OPERAND_THEIRS);
        else base = start + launch.round_offset + WORD(operand + OPERAND_OWN);
    }
    shared->addresses[index] = base + position * WORD(operand + OPERAND_STRIDE);
    shared->partials[index] = description >> 8 & 1;
}

// Tells the peer that a message has come, or that a slot is free again.
INLINE void signal(CONTEXT, uint operand, uint number, bool receives, uint channel) {
    ulong fifo = WORD(operand + OPERAND_THEIRS) + channel * FIFO_BYTES, doorbells = WORD(operand + OPERAND_DOORBELLS);
    if (receives) {
        SHARED_WORD(fifo + FIFO_CREDIT) = number + 1;
    } else {
        uint stamp = low(launch.digest) ^ high(WORD(operand + OPERAND_PEER));
        uint slot = is_counter(launch, shared, operand) ? 0 : number % SLOTS;
        SHARED_WORD(fifo + FIFO_LENGTHS + slot * 8) = WORD(operand + OPERAND_LENGTH);
        system_fence();
        SHARED_WORD(fifo + FIFO_FLAGS + slot * 8) = (ulong)stamp << 32 | (number + 1);
    }
    if (doorbells) {
        system_fence();
        EACH(i, DOORBELLS) SHARED_HALF(doorbells + 8 * i) = 1;
    }
}

// Runs a step on one chunk, unless one of its FIFOs is not ready.
INLINE uint try_step(CONTEXT, ulong factor, uint step, uint channel, uint turn, ulong chunk, uint polls) {
    ulong counts = WORD(step + STEP_COUNTS);
    uint sources = counts & 0xFFFF, operands = sources + (counts >> 16 & 0xFFFF), flags = high(counts);
#define IS_SIGNALLED(index) (flags & SIGNALS && (WORD(OPERAND(index) + OPERAND_KIND) & 255) >= FIFO)
    EACH_OF(i, operands) resolve(launch, shared, OPERAND(i), i, i < sources, flags, channel, turn, chunk, polls);
    block_barrier();
    uint outcome = shared->has_failed ? FAILED : shared->awaited ? BLOCKED : DONE;
    if (outcome == DONE) {
        EACH_OF(i, operands) if (IS_SIGNALLED(i)) {
            ulong fifo = WORD(OPERAND(i) + OPERAND_OWN) + channel * FIFO_BYTES;
            SHARED_WORD(fifo + (i < sources ? FIFO_RECEIVED : FIFO_SENT)) = shared->numbers[i] + 1;
        }
        ulong arithmetic = flags & IS_COPY ? COPY : launch.arithmetic;
        Step work = step_of(arithmetic, factor, WORD(step + STEP_BYTES), sources, operands - sources, flags & IS_FINAL);
        run_step(work, shared->addresses, shared->addresses + sources, shared->partials, thread_index(), work.bytes,
                 thread_count());
    }
    block_barrier();
    if (outcome == DONE) {
        EACH_OF(i, operands) if (IS_SIGNALLED(i)) signal(launch, shared, OPERAND(i), shared->numbers[i], i < sources, channel);
    }
    return outcome;
}

// Runs a sequence from its cursor, which is a round and a step, until it is blocked.
INLINE uint run_sequence(CONTEXT, ulong factor, uint sequence, ulong *cursor, uint polls) {
    uint description = PROGRAM_HEADER + sequence * SEQUENCE_WORDS;
    ulong steps = WORD(description + SEQUENCE_STEPS);
    uint rounds = WORD(description + SEQUENCE_ROUNDS);
    uint round = high(*cursor), step = low(steps) + low(*cursor), outcome = DONE;
    while (round < rounds && outcome == DONE) {
        ulong chunks = WORD(step + STEP_CHUNKS), channels = WORD(step + STEP_CHANNELS), counts = WORD(step + STEP_COUNTS);
        uint stage = high(channels), width = channels & 0xFFFF;
        uint channel = block_index() - (low(channels) >> 16), turn = round - stage;
        ulong chunk = (ulong)turn * width + channel;
        if (round >= stage && channel < width && chunk >= low(chunks) && chunk < high(chunks))
            outcome = try_step(launch, shared, factor, step, channel, turn, chunk, polls);
        if (outcome == DONE) step += STEP_HEADER + ((counts & 0xFFFF) + (counts >> 16 & 0xFFFF)) * OPERAND_WORDS;
        if (step == high(steps)) {
            step = low(steps);
            round++;
        }
    }
    *cursor = outcome == DONE ? FINISHED_CURSOR : (ulong)round << 32 | (step - low(steps));
    return outcome;
}

// Goes round the sequences, so that none waits for another, until all are done or the block has to leave.
INLINE uint run_channel(CONTEXT) {
    // No buffer of another rank is touched unless all of them are in this very call.
    EACH_OF(rank, launch.ranks)
        if (rank > 0 && SHARED_WORD(ENTRY_OF(rank) + ENTRY_STAMP) != launch.digest) shared->has_failed = 1;
    block_barrier();
    uint sequences = WORD(PROGRAM_SEQUENCES), outcome = shared->has_failed ? FAILED : BLOCKED;
    bool suspends = launch.flags & (SUSPENDS | TESTS);
    uint polls = suspends ? 1 + (uint)launch.polls / (sequences ? sequences : 1) : sequences == 1 ? POLLS : 1;
    uint passes = sequences == 1 || suspends ? 1 : PASSES;
    ulong factor = own_factor(launch);
    __global ulong *cursors = (__global ulong *)launch.cursors + block_index() * sequences;
    block_barrier();
    for (uint pass = 0; outcome == BLOCKED && !(suspends && pass > 0); pass++) {
        outcome = DONE;
        for (uint sequence = 0; sequence < sequences && outcome != FAILED; sequence++) {
            ulong cursor = pass == 0 && !(launch.flags & RESUMES) ? 0 : cursors[sequence];
            uint ended = run_sequence(launch, shared, factor, sequence, &cursor, polls);
            // A plain call that never had to wait leaves at once.
            if (ended == DONE && sequences == 1 && !suspends) break;
            block_barrier();
            if (thread_index() == 0) {
                cursors[sequence] = cursor;
                if (ended == BLOCKED && (pass + 1) % passes == 0) {
                    break_silence(launch);
                    // The host clears this, and so learns that the block has looked again.
                    if (pass / passes % sequences == sequence || outcome == DONE)
                        SHARED_WORD(launch.status + STATUS_WAITING) = shared->awaited;
                    if (load_acquire(launch.host + HOST_CANCELLED) || SHARED_WORD(launch.poisoned)) shared->has_failed = 1;
                }
                shared->awaited = 0;
            }
            block_barrier();
            outcome = shared->has_failed ? FAILED : outcome | ended;
            block_barrier();
        }
    }
    return outcome;
}

#include "packets.cl"

// A failed call must not pass for a result, so its outputs become all ones, which is a NaN in every format.
INLINE void fill_outputs(CONTEXT) {
    ulong outputs = WORD(PROGRAM_OUTPUTS);
    LOOP for (uint output = low(outputs); output < high(outputs); output += 3) {
        Address start = (Address)base_of(launch, WORD(output), WORD(output + 1));
        ulong bytes = WORD(output + 2);
        LOOP for (ulong at = thread_index() * ITEM; at < bytes; at += thread_count() * ITEM)
            store_item(start + at, bytes - at < ITEM ? bytes - at : ITEM, (uint4)~0u);
    }
}

// Lets the streams of the ranks that this one has worked for go on. After a failure their own hosts do that.
INLINE void release_ranks(CONTEXT) {
    LOOP for (uint rank = 1; rank < launch.ranks && !(launch.flags & CONTINUES); rank++) {
        SHARED_WORD(ENTRY_OF(rank) + ENTRY_STAMP) = 0;
        SHARED_HALF(launch.rank_flags + rank * FLAGS_BYTES + FLAG_READY) = 0;
    }
    system_fence();
    LOOP for (uint rank = 1; rank < launch.ranks; rank++)
        SHARED_HALF(launch.rank_flags + rank * FLAGS_BYTES + FLAG_DONE) = launch.round + 1;
}

INLINE void tell_host(Launch launch, bool has_failed) {
    if (has_failed) {
        if (!SHARED_WORD(launch.status + STATUS_FAILED)) SHARED_WORD(launch.status + STATUS_FAILED) = launch.number;
        system_fence();
        if (launch.flags & HOLDS) SHARED_WORD(launch.host + HOST_HOLDING) = 1;
        while (launch.flags & HOLDS && !load_acquire(launch.host + HOST_RELEASED)) between_polls();
    }
    if (launch.flags & IS_QUIET) {
        if (!SHARED_HALF(launch.counter + 4)) return;
        SHARED_HALF(launch.counter + 4) = 0;
    }
    if (launch.flags & IS_REPLAY) {
        SHARED_WORD(launch.status + STATUS_WAITING) = 0;
        SHARED_WORD(launch.status + STATUS_REPLAYED) = 1;
    }
    SHARED_WORD(launch.status + STATUS_FINISHED) = launch.number;
}

// The last block to leave speaks for all. Of a call's launches, only the last tells the host.
INLINE void leave(CONTEXT, uint outcome) {
    block_barrier();
    if (thread_index() == 0) {
        uint total = 1 + outcome;
        if (outcome == FAILED) fetch_add(launch.poisoned, 1);
        if (block_count() > 1) total += fetch_add(launch.counter, total);
        shared->total = total;
    }
    block_barrier();
    uint total = shared->total;
    bool is_last = total % BLOCKED == block_count(), has_failed = total >= FAILED;
    bool ends_call = !(launch.flags & (SUSPENDS | CONTINUES));
    if (is_last && has_failed && ends_call) fill_outputs(launch, shared);
    block_barrier();
    if (is_last && thread_index() == 0) {
        if (block_count() > 1) SHARED_HALF(launch.counter) = 0;
        if (shared->program[PROGRAM_ID] != launch.id) SHARED_WORD(launch.mirror) = launch.id;
        if (launch.ranks && !has_failed) release_ranks(launch, shared);
        if (launch.ranks && has_failed) SHARED_HALF(launch.rank_flags + FLAG_BUSY) = 0;
        // With nothing left to wait for, the stream may pass its next wait.
        if (launch.flags & SUSPENDS && (has_failed || total < BLOCKED)) SHARED_HALF(launch.doorbell) = 1;
        if (launch.flags & TESTS && total >= BLOCKED) {
            SHARED_WORD(launch.status + STATUS_MISSED) = 1;
            system_fence();
        }
        if (ends_call) tell_host(launch, has_failed);
        if (launch.ranks) SHARED_HALF(launch.rank_flags + FLAG_BUSY) = 0;
    }
}

// For a queue that cannot wait for a word itself: waits until an earlier call on another queue has finished.
INLINE void await_earlier_call(Launch launch) {
    while (load_acquire(launch.after) < launch.number) {
        if (load_acquire(launch.host + HOST_RELEASED)) {
            fetch_add(launch.poisoned, 1);
            break;
        }
        between_polls();
    }
}

INLINE void run_launch(CONTEXT) {
    if (RARELY(launch.after)) {
        if (thread_index() == 0) await_earlier_call(launch);
        return;
    }
    load_program(launch, shared);
    if (launch.flags & ANNOUNCES && block_index() == 0 && thread_index() == 0 && !shared->has_failed)
        SHARED_WORD(launch.status + STATUS_ENTERED) = launch.number;
    uint outcome = launch.flags & HAS_PACKETS ? run_packets(launch, shared) : run_channel(launch, shared);
    // A small replay that has had nothing to report has nothing to clear up.
    bool is_silent = launch.flags & HAS_PACKETS && launch.flags & IS_QUIET && !shared->has_waited;
    if (is_silent && outcome == DONE && shared->program[PROGRAM_ID] == launch.id) return;
    leave(launch, shared, outcome);
}

#ifndef HAS_ENTRY
KERNEL void run(Launch launch) {
    __local Shared shared;
    run_launch(launch, &shared);
}
#endif
