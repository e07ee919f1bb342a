// map.cu explains the macros.

#include "evaluate.cu"
#include "reduce.cu"

// `out` is (slices, RESULTS, channels).
KERNEL channel_sums(Real* out, Spread s, OPERANDS) {
    auto terms = [&](Index row, Index column) {
        Index i = row * s.columns + column;
        return evaluate(READ(i));
    };
    sum_rows<RESULTS>(s, terms, [&](Index slice, Index column, Sums<RESULTS> sums) {
        UNROLL for (int r = 0; r < RESULTS; r++)
            store(out + (slice * RESULTS + r) * s.columns + column, rounded(sums[r]));
    });
}
