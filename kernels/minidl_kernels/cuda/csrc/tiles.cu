// A block's k-tile of one operand in shared memory: EXTENT along M or N, by TILE_K along the depth.
// It lies as in global memory. K_MAJOR means that neighbours along the depth are contiguous.
template <class Operand, int EXTENT, bool K_MAJOR, int PACK>
struct Tile {
    static constexpr int ROWS = K_MAJOR ? EXTENT : TILE_K, COLUMNS = K_MAJOR ? TILE_K : EXTENT;

    // The padding puts values that are read together into different banks.
    DEVICE static constexpr int at(int row, int column) {
        return row * (COLUMNS + 8) + row / 4 * 8 + column;
    }

    // The offset at `mn` along M or N and `k0` along the depth. For multiples of 4, offsets add up.
    DEVICE static constexpr int offset_of(int mn, int k0) {
        return K_MAJOR ? at(mn, k0) : at(k0, mn);
    }

    static constexpr int SIZE = ROWS * (COLUMNS + 10);

    // The threads form a THREADS_Y by THREADS_X grid, and each copies COPIES_Y by COPIES_X packs.
    static constexpr int PACKS = COLUMNS / PACK;
    static constexpr int THREADS_X = PACKS < 8 ? PACKS : THREADS / ROWS > 8 ? THREADS / ROWS : 8;
    static constexpr int THREADS_Y = THREADS / THREADS_X;
    static constexpr int COPIES_Y = (ROWS + THREADS_Y - 1) / THREADS_Y;
    static constexpr int COPIES_X = (PACKS + THREADS_X - 1) / THREADS_X;

    const Operand& operand;
    const Real* data;
    AxisOffset rows[COPIES_Y], columns[COPIES_X];

    DEVICE static int thread_row(int i) { return threadIdx.x / THREADS_X + i * THREADS_Y; }
    DEVICE static int thread_column(int j) {
        return (threadIdx.x % THREADS_X + j * THREADS_X) * PACK;
    }

    DEVICE Tile(const Operand& operand, const Real* array, Index group, Index first)
        : operand(operand), data(array) {
        if (K_MAJOR) find_rows(first);
        else find_columns(first);
        UNROLL for (int i = 0; i < (K_MAJOR ? COPIES_Y : COPIES_X); i++)
            (K_MAJOR ? rows[i] : columns[i]).offset += group * operand.group_stride;
    }

    DEVICE void find_rows(Index first) {
        UNROLL for (int i = 0; i < COPIES_Y; i++) rows[i] = operand.row(first + thread_row(i));
    }

    DEVICE void find_columns(Index first) {
        UNROLL for (int j = 0; j < COPIES_X; j++)
            columns[j] = operand.column(first + thread_column(j));
    }

    DEVICE void load_async(Real* tile, Index first_k) {
        if (K_MAJOR) find_columns(first_k);
        else find_rows(first_k);
        tile += at(thread_row(0), thread_column(0));
        UNROLL for (int i = 0; i < COPIES_Y; i++) {
            UNROLL for (int j = 0; j < COPIES_X; j++) {
                if (ROWS % THREADS_Y && thread_row(i) >= ROWS) continue;
                if (PACKS % THREADS_X && thread_column(j) >= COLUMNS) continue;
                bool valid = operand.in_bounds(rows[i], columns[j]);
                Offset offset = valid ? rows[i].offset + columns[j].offset : 0;
                copy_async<PACK>(tile + at(i * THREADS_Y, j * THREADS_X * PACK), data + offset,
                                 valid);
            }
        }
    }

    // Four values along the depth from `k0`, for each of N rows or columns from `mn`.
    template <int N>
    DEVICE static Pack<Pack<Real, 4>, N> read(const Real* tile, int mn, int k0) {
        Pack<Pack<Real, 4>, N> values;
        tile += offset_of(mn, k0);
        if (K_MAJOR) {
            UNROLL for (int i = 0; i < N; i++) values[i] = load<4>(tile + at(i, 0));
        } else {
            UNROLL for (int k = 0; k < 4; k++) {
                Pack<Real, N> line = load<N>(tile + at(k, 0));
                UNROLL for (int i = 0; i < N; i++) values[i][k] = line[i];
            }
        }
        return values;
    }
};
