// The factors of a product, as matrices that need not exist in memory. Each says what a row and
// what a column add to an element's address, so that a thread works out either only once.

// Offsets wrap around: a row's or a column's may be out of range, while their sum is not.
struct Share {
    Offset offset;
    Index y, x;
};

constexpr Index OUTSIDE = -((Index)1 << (8 * sizeof(Index) - 3));  // a y that no other makes up for

// The im2col matrix of one group's channels. Steps are negative for a window that is flipped.
struct Patches {
    Index rows, columns, group_step, height, width, channels;
    Divisor out_height, out_width, size_x, each;
    Index stride_y, stride_x, step_y, step_x, top, left;

    DEVICE Share row(Index i) const {
        Index line = i / out_width, image = line / out_height;
        Index y = line % out_height * stride_y - top, x = i % out_width * stride_x - left;
        return {(((Offset)image * height + y) * width + x) * channels, i < rows ? y : OUTSIDE, x};
    }

    DEVICE Share column(Index j) const {
        Index tap = j / each;
        Offset y = (Offset)(tap / size_x) * step_y, x = (Offset)(tap % size_x) * step_x;
        return {(y * width + x) * channels + j % each, j < columns ? (Index)y : OUTSIDE, (Index)x};
    }

    // Unsigned, a place above or left of the image looks too large as well.
    DEVICE bool has(Share row, Share column) const {
        return (Offset)(row.y + column.y) < (Offset)height &&
               (Offset)(row.x + column.x) < (Offset)width;
    }
};

// A matrix whose rows lie in runs of neighbouring values.
struct Matrix {
    Index rows, columns, group_step, row_step, run_step;
    Divisor run;

    DEVICE Share row(Index i) const { return {(Offset)i * row_step, i < rows, 0}; }

    DEVICE Share column(Index j) const {
        return {(Offset)(j / run) * run_step + j % run, j < columns, 0};
    }

    DEVICE bool has(Share row, Share column) const { return row.y && column.y; }
};
