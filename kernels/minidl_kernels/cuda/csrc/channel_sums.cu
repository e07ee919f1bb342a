// map.cu explains the macros.

#include "evaluate.cu"
#include "reduce.cu"

// `out` is (blocks_y, RESULTS, channels).
KERNEL channel_sums(Real* out, ReduceConfig s, OPERANDS) {
    auto terms = [&](Index row, Index column) {
        Index i = row * s.columns + column;
        return evaluate(READ(i));
    };
    sum_rows<RESULTS>(s, terms, [&](Index block_y, Index column, Sums<RESULTS> sums) {
        UNROLL for (int r = 0; r < RESULTS; r++)
            store(out + (block_y * RESULTS + r) * s.columns + column, to_real(sums[r]));
    });
}
