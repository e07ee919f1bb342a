// Add up the rows of a matrix. A block is threads_y by threads_x threads, and the grid is blocks_y
// by blocks_x blocks. Along x they split the columns, a pack for each thread, and along y the rows.
// Each row of blocks leaves one row of partial sums. reductions.py chooses the numbers.
struct ReduceConfig {
    Index rows, columns, threads_y, blocks_y;
    Divisor threads_x, blocks_x;
};

template <int N>
using Sums = Pack<Pack<double>, N>;  // in double, so that a long sum does not drift

// terms(row, column) gives N packs. write(block_y, column, sums) takes their sums.
template <int N, class Terms, class Write>
DEVICE void sum_rows(const ReduceConfig& s, Terms terms, Write write) {
    Index thread = threadIdx.x, block = blockIdx.x;
    Index thread_y = thread / s.threads_x, block_y = block / s.blocks_x;
    Index column = (block % s.blocks_x * s.threads_x + thread % s.threads_x) * WIDTH;
    Index rows = column < s.columns ? s.rows : 0;
    Sums<N> sums = {};
#pragma unroll 4
    for (Index row = block_y * s.threads_y + thread_y; row < rows;
         row += s.blocks_y * s.threads_y)
        sums += terms(row, column);

    // A tree reduction along y: each round adds the upper half's sums to the lower half's.
    Pack<double>* exchange = (Pack<double>*)shared_memory;
    UNROLL for (int n = 0; n < N; n++) {
        for (Index half = s.threads_y / 2; half; half /= 2) {
            if (thread_y >= half && thread_y < 2 * half) exchange[thread] = sums[n];
            __syncthreads();
            if (thread_y < half) sums[n] += exchange[thread + half * s.threads_x];
        }
        __syncthreads();
    }
    if (thread_y == 0 && column < s.columns) write(block_y, column, sums);
}

DEVICE Pack<> to_real(Pack<double> sum) {
    Pack<> pack;
    UNROLL for (int k = 0; k < WIDTH; k++) pack[k] = (Real)sum[k];
    return pack;
}
