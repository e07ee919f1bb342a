// Both kernels work on `rows` rows of the im2col matrix, from row `first`. That part is stored
// as (groups, rows, taps, channels / groups), so that each group is a matrix of its own.

// One thread for each element of the part.
KERNEL im2col(Index count, Real* columns, const Real* x, Geometry g, Index groups, Index first,
              Index rows) {
    Index i = thread_number();
    if (i >= count) return;
    Index each = g.channels / groups;
    Place cell = locate(i, rows, g.size_y * g.size_x, each);
    Index group = cell.image, row = cell.y, tap = cell.x;
    Place out = locate(first + row, g.out_height, g.out_width, 1);
    out.channel = group * each + cell.channel;
    Index source = under(g, out, tap);
    columns[i] = source < 0 ? 0 : x[source];
}

// One thread for each element of the images, which collects its copies.
KERNEL col2im(Index count, Real* x, const Real* columns, Geometry g, Index groups, Index first,
              Index rows) {
    Index i = thread_number();
    if (i >= count) return;
    Place in = locate(i, g.height, g.width, g.channels);
    Index each = g.channels / groups, group = in.channel / each, taps = g.size_y * g.size_x;
    Real sum = first ? x[i] : 0;  // earlier parts of this image have left their share
    for_each_reader(g, in, [&](Index position, Index tap) {
        Index row = position - first;
        if (row < 0 || row >= rows) return;
        sum += columns[((group * rows + row) * taps + tap) * each + in.channel % each];
    });
    x[i] = sum;
}
