// Each channel's mean and variance, in one pass. Shifting by the channel's first value, in double,
// avoids cancellation in E[x^2] - E[x]^2.

#include "reduce.cu"

// `partial` is (2, blocks_y, channels): sums of the shifted values, and of their squares.
KERNEL moment_sums(double* partial, const Real* x, ReduceConfig s) {
    auto terms = [&](Index row, Index column) {
        Pack<> value = load(x + row * s.columns + column), origin = load(x + column);
        Sums<2> powers;
        UNROLL for (int k = 0; k < WIDTH; k++) {
            powers[0][k] = (double)value[k] - origin[k];
            powers[1][k] = powers[0][k] * powers[0][k];
        }
        return powers;
    };
    sum_rows<2>(s, terms, [&](Index block_y, Index column, Sums<2> sums) {
        store(partial + block_y * s.columns + column, sums[0]);
        store(partial + (s.blocks_y + block_y) * s.columns + column, sums[1]);
    });
}

KERNEL moments(Real* mean, Real* variance, const double* partial, const Real* x, ReduceConfig s,
               Index count) {
    auto terms = [&](Index row, Index column) {
        const double* sums = partial + row * s.columns + column;
        return Sums<2>{load(sums), load(sums + s.rows * s.columns)};
    };
    sum_rows<2>(s, terms, [&](Index, Index column, Sums<2> sums) {
        UNROLL for (int k = 0; k < WIDTH; k++) {
            double shift = sums[0][k] / count, var = sums[1][k] / count - shift * shift;
            mean[column + k] = (Real)(x[column + k] + shift);
            variance[column + k] = (Real)(var < 0 ? 0 : var);
        }
    });
}
