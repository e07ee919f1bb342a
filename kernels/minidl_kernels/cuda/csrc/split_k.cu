#include "reduce.cu"

// Add up the splits of a product, each a row here. Then the bias, if not null, and activate(x).
KERNEL reduce_splits(Real* out, const Real* splits, const Real* bias, Divisor units,
                     ReduceConfig s) {
    auto terms = [&](Index row, Index column) {
        return Pack<Pack<>, 1>{load(splits + row * s.columns + column)};
    };
    sum_rows<1>(s, terms, [&](Index, Index column, Sums<1> sums) {
        Pack<> y = to_real(sums[0]);
        if (bias) y += load(bias + column % units);
        UNROLL for (int k = 0; k < WIDTH; k++) y[k] = activate(y[k]).values[0];
        store(out + column, y);
    });
}
