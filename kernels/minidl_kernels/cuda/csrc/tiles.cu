// A block's piece of one factor in shared memory: SIDE rows or columns of the result, by DEPTH
// terms of their sums. It lies as in global memory, with the terms either ACROSS or down.
template <class Factor, int SIDE, bool ACROSS, int PACK>
struct Tile {
    static constexpr int ROWS = ACROSS ? SIDE : DEPTH, COLUMNS = ACROSS ? DEPTH : SIDE;

    // The gaps put values that are read together into different banks.
    DEVICE static constexpr int at(int row, int column) {
        return row * (COLUMNS + 8) + row / 4 * 8 + column;
    }

    // How far on a place along the side and a term lie. For multiples of 4, such steps add up.
    DEVICE static constexpr int skip(int place, int term) {
        return ACROSS ? at(place, term) : at(term, place);
    }

    static constexpr int SIZE = ROWS * (COLUMNS + 10);

    // To copy, the threads stand in LINES of LANES, and each takes TALL by WIDE packs.
    static constexpr int PACKS = COLUMNS / PACK;
    static constexpr int LANES = PACKS < 8 ? PACKS : THREADS / ROWS > 8 ? THREADS / ROWS : 8;
    static constexpr int LINES = THREADS / LANES;
    static constexpr int TALL = (ROWS + LINES - 1) / LINES, WIDE = (PACKS + LANES - 1) / LANES;

    const Factor& factor;
    const Real* data;
    Share rows[TALL], columns[WIDE];

    DEVICE static int my_row(int i) { return threadIdx.x / LANES + i * LINES; }
    DEVICE static int my_column(int j) { return (threadIdx.x % LANES + j * LANES) * PACK; }

    DEVICE Tile(const Factor& factor, const Real* array, Index group, Index first)
        : factor(factor), data(array) {
        if (ACROSS) find_rows(first);
        else find_columns(first);
        UNROLL for (int i = 0; i < (ACROSS ? TALL : WIDE); i++)
            (ACROSS ? rows[i] : columns[i]).offset += group * factor.group_step;
    }

    DEVICE void find_rows(Index first) {
        UNROLL for (int i = 0; i < TALL; i++) rows[i] = factor.row(first + my_row(i));
    }

    DEVICE void find_columns(Index first) {
        UNROLL for (int j = 0; j < WIDE; j++) columns[j] = factor.column(first + my_column(j));
    }

    DEVICE void start_copying(Real* tile, Index first_term) {
        if (ACROSS) find_columns(first_term);
        else find_rows(first_term);
        tile += at(my_row(0), my_column(0));
        UNROLL for (int i = 0; i < TALL; i++) {
            UNROLL for (int j = 0; j < WIDE; j++) {
                if (ROWS % LINES && my_row(i) >= ROWS) continue;
                if (PACKS % LANES && my_column(j) >= COLUMNS) continue;
                bool present = factor.has(rows[i], columns[j]);
                Offset offset = present ? rows[i].offset + columns[j].offset : 0;
                start_copy<PACK>(tile + at(i * LINES, j * LANES * PACK), data + offset, present);
            }
        }
    }

    // Four terms from `term`, for each of N places from `place` along the side.
    template <int N>
    DEVICE static Pack<Pack<Real, 4>, N> read(const Real* tile, int place, int term) {
        Pack<Pack<Real, 4>, N> values;
        tile += skip(place, term);
        if (ACROSS) {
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
