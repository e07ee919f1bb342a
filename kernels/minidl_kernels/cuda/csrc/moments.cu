// Each channel's mean and variance, in one pass. Measuring from the channel's first value, in
// double, keeps the variance from cancelling.

#include "reduce.cu"

// `partial` is (2, slices, channels): sums of distances, and of their squares.
KERNEL moment_sums(double* partial, const Real* x, Spread s) {
    auto terms = [&](Index row, Index column) {
        Pack<> value = load(x + row * s.columns + column), origin = load(x + column);
        Sums<2> powers;
        UNROLL for (int k = 0; k < WIDTH; k++) {
            powers[0][k] = (double)value[k] - origin[k];
            powers[1][k] = powers[0][k] * powers[0][k];
        }
        return powers;
    };
    sum_rows<2>(s, terms, [&](Index slice, Index column, Sums<2> sums) {
        store(partial + slice * s.columns + column, sums[0]);
        store(partial + (s.slices + slice) * s.columns + column, sums[1]);
    });
}

KERNEL moments(Real* mean, Real* variance, const double* partial, const Real* x, Spread s,
               Index count) {
    auto terms = [&](Index row, Index column) {
        const double* sums = partial + row * s.columns + column;
        return Sums<2>{load(sums), load(sums + s.rows * s.columns)};
    };
    sum_rows<2>(s, terms, [&](Index, Index column, Sums<2> sums) {
        UNROLL for (int k = 0; k < WIDTH; k++) {
            double shift = sums[0][k] / count, spread = sums[1][k] / count - shift * shift;
            mean[column + k] = (Real)(x[column + k] + shift);
            variance[column + k] = (Real)(spread < 0 ? 0 : spread);
        }
    });
}
