#include "window.cu"

// One thread for each pack of the matrix.
KERNEL im2col(Index count, Real* columns, const Real* x, Geometry g, Divisor taps) {
    Index i = thread_number() * WIDTH;
    if (i >= count) return;
    Index cell = i / g.channels;
    Place out = locate(cell / taps * g.channels, g.out_height, g.out_width, g.channels);
    out.channel = i % g.channels;
    Index source = under(g, out, cell % taps);
    store(columns + i, source < 0 ? same(0) : load(x + source));
}

// One thread for each pack of the images, which collects its copies. `columns` holds `rows` rows
// of the matrix from row `first`, as (rows, groups, taps, each).
KERNEL col2im(Index count, Real* x, const Real* columns, Geometry g, Divisor each, Index first,
              Index rows) {
    Index i = thread_number() * WIDTH;
    if (i >= count) return;
    Place in = locate(i, g.height, g.width, g.channels);
    Index taps = g.size_y * g.size_x, start = in.channel / each * taps * each + in.channel % each;
    Pack<> sum = first ? load(x + i) : same(0);  // the share of this image's earlier parts
    for_each_reader(g, in, [&](Index position, Index tap) {
        Index row = position - first;
        if (row < 0 || row >= rows) return;
        sum += load(columns + row * taps * g.channels + tap * each + start);
    });
    store(x + i, sum);
}
