// fused_loop.py defines these macros:
//   OPERANDS   the formula's inputs as parameters     READ(i)   their packs at element i
//   OUTPUTS    its outputs as parameters              TARGETS   their names

#include "evaluate.cu"

// An output may also be an operand.
KERNEL map(Index count, OUTPUTS, OPERANDS) {
    Index i = global_thread_id() * WIDTH;
    if (i >= count) return;
    auto results = evaluate(READ(i));
    Real* targets[] = {TARGETS};
    UNROLL for (int r = 0; r < RESULTS; r++) store(targets[r] + i, results[r]);
}
