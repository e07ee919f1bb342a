// Every matrix product: dense layers, and convolution and its gradients as implicit im2col.
//
// The result is M by N, and the sums are K deep. A block makes one tile of the result. It
// multiplies one k-tile (TILE_K of the depth) at a time in shared memory, while the next is being
// copied there (double buffering). Its WARPS_M by WARPS_N warps each hold FRAGMENTS_M by
// FRAGMENTS_N fragments of 16x16 sums in registers. Of each fragment, lane 4g + q has rows 2g and
// 2g + 1, and columns 4q to 4q + 3. gemm.py defines the numbers in capitals, and activate(x).

constexpr int THREADS = 32 * WARPS_M * WARPS_N;
constexpr int WARP_ROWS = 16 * FRAGMENTS_M, WARP_COLUMNS = 16 * FRAGMENTS_N;

#include "ptx.cu"
#include "operands.cu"
#include "tiles.cu"

using Left = Tile<Patches, WARPS_M * WARP_ROWS, !LEFT_TRANSPOSED, LEFT_PACK>;
using Right = Tile<Matrix, WARPS_N * WARP_COLUMNS, RIGHT_TRANSPOSED, RIGHT_PACK>;
using Accumulators = Pack<Real, 4>[FRAGMENTS_M][FRAGMENTS_N][2];

// The result is (splits, rows, groups, columns). Each split sums `k_tiles` of the depth.
struct Params {
    Index rows, columns, depth, k_tiles;
    Divisor tiles_n, tiles_m, groups;
};

#if TENSOR_CORES

// The tensor cores truncate a value to 10 bits, which would shrink every product. This adds, on
// average, the half unit that they drop: nearly as good as rounding, in one instruction.
DEVICE float debiased(float value) { return value * (1 + 0.7213f / 2048); }

// Permuting the depth, the rows or the columns is harmless if both operands and the sums agree. So
// each lane passes neighbours that it can load at once, not the scattered elements of PTX's layout.
DEVICE void multiply_tiles(Accumulators& sums, const Real* left, const Real* right, int g, int q) {
    UNROLL for (int k0 = 0; k0 < TILE_K; k0 += 16) {
        Pack<Pack<Real, 4>, 2> columns[FRAGMENTS_N];
        UNROLL for (int j = 0; j < FRAGMENTS_N; j++)
            columns[j] = Right::read<2>(right + Right::offset_of(16 * j, k0), 2 * g, 4 * q);
        UNROLL for (int i = 0; i < FRAGMENTS_M; i++) {
            auto rows = Left::read<2>(left + Left::offset_of(16 * i, k0), 2 * g, 4 * q);
            UNROLL for (int k = 0; k < 4; k += 2) {
                Pack<float, 4> a = {debiased(rows[0][k]), debiased(rows[1][k]),
                                    debiased(rows[0][k + 1]), debiased(rows[1][k + 1])};
                UNROLL for (int n = 0; n < 2 * FRAGMENTS_N; n++) {
                    auto& column = columns[n / 2][n % 2];
                    auto &upper = sums[i][n / 2][0], &lower = sums[i][n / 2][1];
                    tensor_core(upper[n % 2], upper[n % 2 + 2], lower[n % 2], lower[n % 2 + 2], a,
                                {debiased(column[k]), debiased(column[k + 1])});
                }
            }
        }
    }
}

#else

DEVICE void multiply_tiles(Accumulators& sums, const Real* left, const Real* right, int g, int q) {
    // Unrolled in full, a large tile's loop is slower.
#pragma unroll(FRAGMENTS_M * FRAGMENTS_N < 8 ? TILE_K / 4 : 2)
    for (int k0 = 0; k0 < TILE_K; k0 += 4) {
        Pack<Pack<Real, 4>, 4> columns[FRAGMENTS_N];
        UNROLL for (int j = 0; j < FRAGMENTS_N; j++)
            columns[j] = Right::read<4>(right + Right::offset_of(16 * j, k0), 4 * q, 0);
        UNROLL for (int i = 0; i < FRAGMENTS_M; i++) {
            auto rows = Left::read<2>(left + Left::offset_of(16 * i, k0), 2 * g, 0);
            UNROLL for (int k = 0; k < 4; k++) {
                UNROLL for (int n = 0; n < 4 * FRAGMENTS_N; n++) {
                    sums[i][n / 4][0][n % 4] += rows[0][k] * columns[n / 4][n % 4][k];
                    sums[i][n / 4][1][n % 4] += rows[1][k] * columns[n / 4][n % 4][k];
                }
            }
        }
    }
}

#endif

// A lane's four columns of each fragment start as their bias.
DEVICE void init_with_bias(Accumulators& sums, const Real* bias, Index count) {
    UNROLL for (int n = 0; n < 4 * FRAGMENTS_N; n++) {
        int column = n / 4 * 16 + n % 4;
        Real value = column < count ? bias[column] : 0;
        UNROLL for (int i = 0; i < 2 * FRAGMENTS_M; i++) sums[i / 2][n / 4][i % 2][n % 4] = value;
    }
}

// `out` is where a lane's first sum belongs. `rows` and `columns` are counted from there.
DEVICE void epilogue(Accumulators& sums, Real* out, Index row_stride, Index rows, Index columns) {
    UNROLL for (int i = 0; i < 2 * FRAGMENTS_M; i++) {
        UNROLL for (int n = 0; n < 4 * FRAGMENTS_N; n += WIDTH) {
            int row = i / 2 * 16 + i % 2, column = n / 4 * 16 + n % 4;
            Pack<> y;
            UNROLL for (int k = 0; k < WIDTH; k++)
                y[k] = activate(sums[i / 2][n / 4][i % 2][n % 4 + k]).values[0];
            if (row < rows && column < columns) store(out + row * row_stride + column, y);
        }
    }
}

KERNEL __launch_bounds__(THREADS, BLOCKS_PER_SM)
gemm(Real* out, const Real* __restrict__ left_array, const Real* __restrict__ right_array,
        const Real* __restrict__ bias, const __grid_constant__ Patches patches,
        const __grid_constant__ Matrix matrix, Params params) {
    Index block = blockIdx.x, tile_row = block / params.tiles_n;
    Index matrix_index = tile_row / params.tiles_m;  // counts the groups of each split
    Index block_row = tile_row % params.tiles_m * WARPS_M * WARP_ROWS;
    Index group = matrix_index % params.groups;
    Index block_column = block % params.tiles_n * WARPS_N * WARP_COLUMNS;
    Index split = matrix_index / params.groups;
    int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
    int warp_row = warp / WARPS_N * WARP_ROWS, warp_column = warp % WARPS_N * WARP_COLUMNS;

    Left left(patches, left_array, group, block_row);
    Right right(matrix, right_array, group, block_column);
    Index first = split * params.k_tiles * TILE_K;
    Index k_tiles = (params.depth - first + TILE_K - 1) / TILE_K;
    k_tiles = k_tiles < params.k_tiles ? k_tiles : params.k_tiles;
    auto tiles = [](Index k_tile) {
        return (Real*)shared_memory + (k_tile & 1) * (Left::SIZE + Right::SIZE);
    };
    auto fetch = [&](Index k_tile) {
        if (k_tile >= k_tiles) return;
        left.load_async(tiles(k_tile), first + k_tile * TILE_K);
        right.load_async(tiles(k_tile) + Left::SIZE, first + k_tile * TILE_K);
    };

    fetch(0);
    Accumulators sums;
    Index row = block_row + warp_row + 2 * g, column = block_column + warp_column + 4 * q;
    init_with_bias(sums, bias + group * params.columns + column,
                   bias ? params.columns - column : 0);
    for (Index k_tile = 0; k_tile < k_tiles; k_tile++) {
        wait_for_copies();
        __syncthreads();  // this k-tile has arrived, and nobody still reads the one before
        fetch(k_tile + 1);
        multiply_tiles(sums, tiles(k_tile) + Left::offset_of(warp_row, 0),
                       tiles(k_tile) + Left::SIZE + Right::offset_of(warp_column, 0), g, q);
    }
    if (row >= params.rows) return;
    out += ((split * params.rows + row) * params.groups + group) * params.columns + column;
    epilogue(sums, out, params.groups * params.columns, params.rows - row, params.columns - column);
}
