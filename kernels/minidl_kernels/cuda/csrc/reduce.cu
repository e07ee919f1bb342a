// Add up the rows of a matrix. A block is `levels` of `lanes` threads, each lane with a pack of
// columns. Blocks side by side take a band of columns each; those above one another, a slice of
// the rows, and leave one row of sums each. `spread` in reductions.py chooses the numbers.
struct Spread {
    Index rows, columns, levels, slices;
    Divisor lanes, bands;
};

template <int N>
using Sums = Pack<Pack<double>, N>;  // in double, so that a long sum does not drift

// terms(row, column) gives N packs. keep(slice, column, sums) takes their sums.
template <int N, class Terms, class Keep>
DEVICE void sum_rows(const Spread& s, Terms terms, Keep keep) {
    Index thread = threadIdx.x, block = blockIdx.x;
    Index level = thread / s.lanes, slice = block / s.bands;
    Index column = (block % s.bands * s.lanes + thread % s.lanes) * WIDTH;
    Index rows = column < s.columns ? s.rows : 0;
    Sums<N> sums = {};
#pragma unroll 4
    for (Index row = slice * s.levels + level; row < rows; row += s.slices * s.levels)
        sums += terms(row, column);

    // The upper half of the levels hands its sums to the lower half, again and again.
    Pack<double>* handed = (Pack<double>*)shared_memory;
    UNROLL for (int n = 0; n < N; n++) {
        for (Index half = s.levels / 2; half; half /= 2) {
            if (level >= half && level < 2 * half) handed[thread] = sums[n];
            __syncthreads();
            if (level < half) sums[n] += handed[thread + half * s.lanes];
        }
        __syncthreads();
    }
    if (level == 0 && column < s.columns) keep(slice, column, sums);
}

DEVICE Pack<> rounded(Pack<double> sum) {
    Pack<> pack;
    UNROLL for (int k = 0; k < WIDTH; k++) pack[k] = (Real)sum[k];
    return pack;
}
