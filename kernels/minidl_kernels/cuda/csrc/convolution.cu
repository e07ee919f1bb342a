#include "window.cu"

// One thread for each pack of the matrix.
KERNEL im2col(Index count, Real* columns, const Real* x, Geometry g, Divisor taps) {
    Index i = global_thread_id() * WIDTH;
    if (i >= count) return;
    Index cell = i / g.channels;
    Coord out = unravel(cell / taps * g.channels, g.out_height, g.out_width, g.channels);
    out.channel = i % g.channels;
    Index source = input_offset(g, out, cell % taps);
    store(columns + i, source < 0 ? splat(0) : load(x + source));
}

// One thread for each pack of the images, which sums the entries that im2col copied it to.
// `columns` holds `rows` rows of the matrix from row `first`, as (rows, groups, taps, channels).
KERNEL col2im(Index count, Real* x, const Real* columns, Geometry g, Divisor group_channels,
              Index first, Index rows) {
    Index i = global_thread_id() * WIDTH;
    if (i >= count) return;
    Coord in = unravel(i, g.height, g.width, g.channels);
    Index taps = g.size_y * g.size_x;
    Index start = in.channel / group_channels * taps * group_channels + in.channel % group_channels;
    Pack<> sum = first ? load(x + i) : splat(0);  // add to this image's earlier chunks
    for_each_window(g, in, [&](Index position, Index tap) {
        Index row = position - first;
        if (row < 0 || row >= rows) return;
        sum += load(columns + row * taps * g.channels + tap * group_channels + start);
    });
    store(x + i, sum);
}
