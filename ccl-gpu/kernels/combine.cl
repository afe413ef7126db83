// OpenCL's kernel: one step on a whole grid. The back end puts formats.cl before this file, and reduce.cl in the
// place of the line that includes it.

#define OPERANDS 16
#define IN_FLIGHT 2

typedef const ulong *Words;

#include "reduce.cl"

// A `cl_mem` has no address, so each operand is an argument and an offset.
// `share` is the items in a row that each work item takes on a CPU, and 0 on a GPU, where neighbours interleave.
typedef struct {
    ulong arithmetic, factor, bytes, source_count, target_count, is_final, share;
    ulong sources[OPERANDS], targets[OPERANDS], partials[OPERANDS];
} Arguments;

#define SIXTEEN(f, x) f(x, 0) f(x, 1) f(x, 2) f(x, 3) f(x, 4) f(x, 5) f(x, 6) f(x, 7) \
    f(x, 8) f(x, 9) f(x, 10) f(x, 11) f(x, 12) f(x, 13) f(x, 14) f(x, 15)
#define PARAMETER(list, i) Address list##i,
#define RESOLVE(list, i) (ulong)list##i + given.list[i],

__kernel void combine(SIXTEEN(PARAMETER, sources) SIXTEEN(PARAMETER, targets) Arguments given) {
    ulong sources[] = {SIXTEEN(RESOLVE, sources)}, targets[] = {SIXTEEN(RESOLVE, targets)};
    Step step = step_of(given.arithmetic, given.factor, given.bytes, given.source_count, given.target_count, given.is_final);
    ulong at = get_global_id(0) * (given.share ? given.share : 1), end = step.bytes;
    if (given.share && (at + given.share) * ITEM < end) end = (at + given.share) * ITEM;
    run_step(step, sources, targets, given.partials, at, end, given.share ? 1 : get_global_size(0));
}
