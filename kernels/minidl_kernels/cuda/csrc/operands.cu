// The operands of a product, as matrices that need not exist in memory. Each says what a row and
// what a column add to an element's address, so that a thread works out either only once.

// A row's or a column's part of an element's offset, and of its coordinates in the image.
// Offsets wrap around: a row's or a column's may be out of range, while their sum is not.
struct AxisOffset {
    Offset offset;
    Index y, x;
};

// The y of a row or a column beyond the matrix: so negative that any sum with it is out of bounds.
constexpr Index OUTSIDE = -((Index)1 << (8 * sizeof(Index) - 3));

// The im2col matrix of one group's channels. Dilations are negative for a window that is flipped.
struct Patches {
    Index rows, columns, group_stride, height, width, channels;
    Divisor out_height, out_width, size_x, group_channels;
    Index stride_y, stride_x, dilation_y, dilation_x, top, left;

    DEVICE AxisOffset row(Index i) const {
        Index image_row = i / out_width, image = image_row / out_height;
        Index y = image_row % out_height * stride_y - top, x = i % out_width * stride_x - left;
        return {(((Offset)image * height + y) * width + x) * channels, i < rows ? y : OUTSIDE, x};
    }

    DEVICE AxisOffset column(Index j) const {
        Index tap = j / group_channels;
        Offset y = (Offset)(tap / size_x) * dilation_y, x = (Offset)(tap % size_x) * dilation_x;
        return {(y * width + x) * channels + j % group_channels, j < columns ? (Index)y : OUTSIDE,
                (Index)x};
    }

    // As unsigned numbers, negative coordinates are too large as well.
    DEVICE bool in_bounds(AxisOffset row, AxisOffset column) const {
        return (Offset)(row.y + column.y) < (Offset)height &&
               (Offset)(row.x + column.x) < (Offset)width;
    }
};

// A matrix whose rows consist of contiguous runs. Here y only says whether an index is in bounds.
struct Matrix {
    Index rows, columns, group_stride, row_stride, run_stride;
    Divisor run;

    DEVICE AxisOffset row(Index i) const { return {(Offset)i * row_stride, i < rows, 0}; }

    DEVICE AxisOffset column(Index j) const {
        return {(Offset)(j / run) * run_stride + j % run, j < columns, 0};
    }

    DEVICE bool in_bounds(AxisOffset row, AxisOffset column) const { return row.y && column.y; }
};
