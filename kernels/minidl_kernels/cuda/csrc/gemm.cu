// Every matrix product: dense layers, and convolution and its gradients as implicit im2col.
//
// A block makes a tile of the result, one slab of DEPTH terms at a time, while the next slab is on
// its way. Its WARPS_DOWN by WARPS_ACROSS warps each hold SQUARES_DOWN by SQUARES_ACROSS squares of
// 16x16 sums in registers. Of each square, lane 4g + q has rows 2g and 2g + 1, and columns 4q to
// 4q + 3. gemm.py defines the numbers in capitals, and activate(x).

constexpr int THREADS = 32 * WARPS_DOWN * WARPS_ACROSS;
constexpr int WARP_ROWS = 16 * SQUARES_DOWN, WARP_COLUMNS = 16 * SQUARES_ACROSS;

#include "ptx.cu"
#include "operands.cu"
#include "tiles.cu"

using Left = Tile<Patches, WARPS_DOWN * WARP_ROWS, !LEFT_TRANSPOSED, LEFT_PACK>;
using Right = Tile<Matrix, WARPS_ACROSS * WARP_COLUMNS, RIGHT_TRANSPOSED, RIGHT_PACK>;
using Squares = Pack<Real, 4>[SQUARES_DOWN][SQUARES_ACROSS][2];

// The result is (splits, rows, groups, columns). Each split sums its own `slabs` slabs of terms.
struct Job {
    Index rows, columns, terms, slabs;
    Divisor tiles_across, tiles_down, groups;
};

#if TENSOR_CORES

// The tensor cores cut a factor off after 10 bits, which would shrink every product. This adds, on
// average, the half unit that they drop: nearly as good as rounding, in one instruction.
DEVICE float nudged(float factor) { return factor * (1 + 0.7213f / 2048); }

// Terms, rows and columns may come in any order, if all agree on it. So each lane hands the tensor
// cores neighbours that it can read at once, in place of the scattered elements that they expect.
DEVICE void multiply(Squares& sums, const Real* left, const Real* right, int g, int q) {
    UNROLL for (int term = 0; term < DEPTH; term += 16) {
        Pack<Pack<Real, 4>, 2> columns[SQUARES_ACROSS];
        UNROLL for (int j = 0; j < SQUARES_ACROSS; j++)
            columns[j] = Right::read<2>(right + Right::skip(16 * j, term), 2 * g, 4 * q);
        UNROLL for (int i = 0; i < SQUARES_DOWN; i++) {
            auto rows = Left::read<2>(left + Left::skip(16 * i, term), 2 * g, 4 * q);
            UNROLL for (int k = 0; k < 4; k += 2) {
                Pack<float, 4> a = {nudged(rows[0][k]), nudged(rows[1][k]),
                                    nudged(rows[0][k + 1]), nudged(rows[1][k + 1])};
                UNROLL for (int n = 0; n < 2 * SQUARES_ACROSS; n++) {
                    auto& column = columns[n / 2][n % 2];
                    auto &upper = sums[i][n / 2][0], &lower = sums[i][n / 2][1];
                    tensor_core(upper[n % 2], upper[n % 2 + 2], lower[n % 2], lower[n % 2 + 2], a,
                                {nudged(column[k]), nudged(column[k + 1])});
                }
            }
        }
    }
}

#else

DEVICE void multiply(Squares& sums, const Real* left, const Real* right, int g, int q) {
    // Unrolled in full, a large tile's loop is slower.
#pragma unroll(SQUARES_DOWN * SQUARES_ACROSS < 8 ? DEPTH / 4 : 2)
    for (int term = 0; term < DEPTH; term += 4) {
        Pack<Pack<Real, 4>, 4> columns[SQUARES_ACROSS];
        UNROLL for (int j = 0; j < SQUARES_ACROSS; j++)
            columns[j] = Right::read<4>(right + Right::skip(16 * j, term), 4 * q, 0);
        UNROLL for (int i = 0; i < SQUARES_DOWN; i++) {
            auto rows = Left::read<2>(left + Left::skip(16 * i, term), 2 * g, 0);
            UNROLL for (int k = 0; k < 4; k++) {
                UNROLL for (int n = 0; n < 4 * SQUARES_ACROSS; n++) {
                    sums[i][n / 4][0][n % 4] += rows[0][k] * columns[n / 4][n % 4][k];
                    sums[i][n / 4][1][n % 4] += rows[1][k] * columns[n / 4][n % 4][k];
                }
            }
        }
    }
}

#endif

// A lane's four columns of each square start as their bias.
DEVICE void start(Squares& sums, const Real* bias, Index count) {
    UNROLL for (int n = 0; n < 4 * SQUARES_ACROSS; n++) {
        int column = n / 4 * 16 + n % 4;
        Real value = column < count ? bias[column] : 0;
        UNROLL for (int i = 0; i < 2 * SQUARES_DOWN; i++) sums[i / 2][n / 4][i % 2][n % 4] = value;
    }
}

// `out` is where a lane's first sum belongs. The result has so many rows and columns from there on.
DEVICE void finish(Squares& sums, Real* out, Index row_step, Index rows, Index columns) {
    UNROLL for (int i = 0; i < 2 * SQUARES_DOWN; i++) {
        UNROLL for (int n = 0; n < 4 * SQUARES_ACROSS; n += WIDTH) {
            int row = i / 2 * 16 + i % 2, column = n / 4 * 16 + n % 4;
            Pack<> y;
            UNROLL for (int k = 0; k < WIDTH; k++)
                y[k] = activate(sums[i / 2][n / 4][i % 2][n % 4 + k]).values[0];
            if (row < rows && column < columns) store(out + row * row_step + column, y);
        }
    }
}

KERNEL __launch_bounds__(THREADS, RESIDENT)
product(Real* out, const Real* __restrict__ left_array, const Real* __restrict__ right_array,
        const Real* __restrict__ bias, const __grid_constant__ Patches patches,
        const __grid_constant__ Matrix matrix, Job job) {
    Index block = blockIdx.x, band = block / job.tiles_across, layer = band / job.tiles_down;
    Index top = band % job.tiles_down * WARPS_DOWN * WARP_ROWS, group = layer % job.groups;
    Index side = block % job.tiles_across * WARPS_ACROSS * WARP_COLUMNS, split = layer / job.groups;
    int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
    int down = warp / WARPS_ACROSS * WARP_ROWS, across = warp % WARPS_ACROSS * WARP_COLUMNS;

    Left left(patches, left_array, group, top);
    Right right(matrix, right_array, group, side);
    Index first = split * job.slabs * DEPTH, slabs = (job.terms - first + DEPTH - 1) / DEPTH;
    slabs = slabs < job.slabs ? slabs : job.slabs;
    auto tiles = [](Index slab) {
        return (Real*)shared_memory + (slab & 1) * (Left::SIZE + Right::SIZE);
    };
    auto fetch = [&](Index slab) {
        if (slab >= slabs) return;
        left.start_copying(tiles(slab), first + slab * DEPTH);
        right.start_copying(tiles(slab) + Left::SIZE, first + slab * DEPTH);
    };

    fetch(0);
    Squares sums;
    Index row = top + down + 2 * g, column = side + across + 4 * q;
    start(sums, bias + group * job.columns + column, bias ? job.columns - column : 0);
    for (Index slab = 0; slab < slabs; slab++) {
        wait_for_copies();
        __syncthreads();  // this slab has arrived, and nobody still reads the one before
        fetch(slab + 1);
        multiply(sums, tiles(slab) + Left::skip(down, 0),
                 tiles(slab) + Left::SIZE + Right::skip(across, 0), g, q);
    }
    if (row >= job.rows) return;
    out += ((split * job.rows + row) * job.groups + group) * job.columns + column;
    finish(sums, out, job.groups * job.columns, job.rows - row, job.columns - column);
}
